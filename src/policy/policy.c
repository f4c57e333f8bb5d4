#include "src/policy/policy.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/pattern.h"
#include "src/model/input_rounding.h"
#include "src/model/model.h"
#include "src/policy/four_bit.h"
#include "src/policy/raises.h"
#include "src/policy/recipes.h"
#include "src/policy/unrecognised.h"
#include "src/text/samples.h"

const char *const method_names[METHOD_COUNT] = {
    [METHOD_RTN] = "rtn", [METHOD_SMOOTH] = "smooth", [METHOD_BEST] = "best"
};

const char *const cache_code_names[CODE_COUNT] = { [CODE_INT8] = "int8", [CODE_E4M3] = "fp8" };

enum dtype output_dtype_for(const struct plan_options *options, const struct checkpoint *source)
{
    if (options->dtype)
        return options->dtype;
    /* Scales suit only the dtype that they were made for. */
    if (options->scheme && server_forces_f16(&options->target, source->config))
        return DTYPE_F16;
    return has_chip(&options->target, WITHOUT_BF16) ? DTYPE_F16 : checkpoint_half_dtype(source);
}

bool can_calibrate(const struct checkpoint *source, bool has_samples)
{
    struct error ignored = { 0 };
    struct model *model = model_open(source, &ignored);
    bool can = model && (has_samples || tokenizer_is_usable(source->folder, &ignored));

    model_close(model);
    return can;
}

bool can_calibrate_mtp(const struct checkpoint *source)
{
    struct error ignored = { 0 };
    struct model *model = model_open(source, &ignored);
    bool can = model && model->mtp;

    model_close(model);
    return can;
}

const struct scheme *default_scheme(const struct plan_options *options,
                                    const struct checkpoint *source, bool may_be_static)
{
    struct target target = target_serving(options->target, source->config);
    unsigned features = model_features(source->config, output_dtype_for(options, source));
    bool wants_static = may_be_static && recipe_for(source->config, options->format).is_static;

    return target_best_scheme(
        &target, (struct folder_traits){ source->config, options->format, features },
        wants_static ? scheme_with(CODE_INT8, CODE_INT8, true) : DEFAULT_SCHEME, may_be_static);
}

const struct scheme *scheme_by_default(const struct plan_options *options, const char *linear_name)
{
    return options->is_for_experts && !experts_prefix(linear_name) ? options->beside_experts
                                                                   : options->scheme;
}

struct affine input_grid_for(const struct policy *policy, struct range range)
{
    struct encoding inputs = { CODE_INT8, .has_zero = target_takes_zero_points(&policy->target) };

    return grid_for(&inputs, range, scale_precision(policy));
}

/* ---- What a quantized source brings ---- */

bool is_int8_source(const struct checkpoint *source)
{
    for (size_t i = 0; i < source->tensors.count; i++)
        if (source->tensors.items[i].code == CODE_INT8)
            return true;
    return false;
}

bool can_repack(const struct plan_options *options, const struct checkpoint *source)
{
    return is_int8_source(source) || four_bit_keeps_codes(options, source);
}

bool has_static_layers(const struct checkpoint *source)
{
    for (size_t i = 0; i < source->shards.tensors.count; i++)
        if (ends_with(source->shards.tensors.items[i].name, ".input_scale"))
            return is_int8_source(source);
    return false;
}

/* The Ascend formats and GPTQ store zero points whether or not they are all zeros. */
bool can_keep_codes(const struct checkpoint *source, const struct tensor *tensor,
                    const struct scheme *scheme)
{
    bool is_symmetric = !tensor->zero_point || is_ascend_format(source->dialect.format) ||
                        json_flag(source->dialect.rules, "sym", false);

    return has_codes_like(tensor, &scheme->weights) && is_symmetric && !is_sparse(scheme);
}

static const struct scheme *scheme_in_source(const struct linear *linear,
                                             const struct input_rounding *rounding)
{
    if (linear->tensor->code != CODE_INT8)
        return scheme_with(CODE_E4M3, CODE_E4M3, false);
    return scheme_with(CODE_INT8, rounding->encoding.code ? CODE_INT8 : CODE_FLOAT,
                       rounding->is_static);
}

static struct affine carried_grid(const struct policy *policy, struct affine grid)
{
    struct range covered = { (INT8_MIN - grid.zero_point) * grid.scale,
                             (INT8_MAX - grid.zero_point) * grid.scale };

    if (grid.zero_point != 0 && !target_takes_zero_points(&policy->target))
        return input_grid_for(policy, covered);
    grid.scale = symmetric_scale(grid.scale, 1, scale_precision(policy));
    return grid;
}

static int follow_source(struct policy *policy, size_t index, struct error *err)
{
    const struct linear *linear = &policy->linears.all.items[index];
    struct input_rounding rounding;

    if (!linear->tensor->scale) {
        policy->intents[index] = (struct decision){ NULL, REASON_SOURCE };
        return 0;
    }
    if (linear->tensor->packing)
        return 0; /* it gets --scheme, which may or may not hold its codes */
    if (input_rounding_read(&rounding, linear, policy->source, err))
        return -1;
    if (rounding.encoding.code == CODE_INT8 && rounding.is_static)
        policy->source_grids[index] = carried_grid(policy, rounding.grid);
    if (!policy->options->has_scheme ||
        (is_w4a8(policy->options->scheme) && !experts_prefix(linear->name)))
        policy->intents[index] =
            (struct decision){ scheme_in_source(linear, &rounding), REASON_SOURCE };
    return 0;
}

/* ---- --skip and --layer ---- */

/* Norms and the like are modules too, though no choice changes them. */
static bool matches_some_module(const struct checkpoint *source, const struct pattern *pattern)
{
    for (size_t i = 0; i < source->tensors.count; i++) {
        const struct tensor *tensor = &source->tensors.items[i];
        if (tensor->shape.rank < 2 && pattern_matches(pattern, module_of(tensor->name).text))
            return true;
    }
    return false;
}

/* An expert also goes by the name of the stack that holds it. */
static bool matches_linear(const struct pattern *pattern, const struct linear *linear)
{
    const char *stack = linear->whole->name;

    if (pattern_matches(pattern, linear->name))
        return true;
    return linear->whole->shape.rank == 3 &&
           pattern_matches(pattern, ends_with(stack, ".weight") ? module_of(stack).text : stack);
}

/* The vendors' recipes go with quantized experts, so they do not hold if --skip names all those. */
static bool skips_all_experts(const struct policy *policy)
{
    size_t count = policy->linears.all.count;
    bool *is_skipped = allocate(count, sizeof *is_skipped), skips_all = true, has_experts = false;
    struct error ignored = { 0 };

    for (size_t k = 0; k < policy->options->choices.count; k++) {
        const struct choice *choice = &policy->options->choices.items[k];
        struct pattern *pattern =
            choice->scheme ? NULL : pattern_compile(choice->pattern, &ignored);
        for (size_t i = 0; i < count && pattern; i++)
            is_skipped[i] |= matches_linear(pattern, &policy->linears.all.items[i]);
        pattern_free(pattern);
    }
    for (size_t i = 0; i < count; i++) {
        bool is_expert = experts_prefix(policy->linears.all.items[i].name);
        has_experts |= is_expert;
        skips_all &= is_skipped[i] || !is_expert;
    }
    free(is_skipped);
    return skips_all && has_experts;
}

/* `groups` has each linear's fused group, or NULL. Returns whether the pattern matched a linear. */
static bool apply_choice(struct policy *policy, const struct choice *choice,
                         const struct pattern *pattern, const char *const *groups,
                         struct reporter *reporter)
{
    const struct linear *linears = policy->linears.all.items;
    struct decision chosen = { choice->scheme, REASON_CHOSEN };
    struct table matched_groups = { 0 };
    struct name_list widened = { 0 }, kept = { 0 };
    bool has_matched = false;

    for (size_t i = 0; i < policy->linears.all.count; i++) {
        if (!matches_linear(pattern, &linears[i]))
            continue;
        has_matched = true;
        if (linears[i].role == ROLE_PROJECTION || !choice->scheme)
            policy->intents[i] = chosen;
        else
            name_list_add(&kept, linears[i].name);
        if (groups[i])
            table_add(&matched_groups, groups[i], &linears[i]);
    }
    for (size_t i = 0; i < policy->linears.all.count; i++) {
        if (!groups[i] || !table_get(&matched_groups, groups[i]) ||
            matches_linear(pattern, &linears[i]))
            continue;
        policy->intents[i] = chosen;
        name_list_add(&widened, linears[i].name);
    }
    if (widened.count)
        report_note(reporter,
                    "%s '%s' also applies to %s: servers fuse these with the layers it matches",
                    choice->flag, choice->pattern, widened.text);
    if (kept.count)
        report_note(reporter, "%s '%s' leaves %s float: only projections are quantized",
                    choice->flag, choice->pattern, kept.text);
    table_free(&matched_groups);
    return has_matched;
}

/* `example` is the name of a projection. */
static int apply_choices(struct policy *policy, const char *example, struct reporter *reporter,
                         struct error *err)
{
    struct arena arena = { 0 };
    const char **groups = arena_allocate(&arena, policy->linears.all.count, sizeof *groups);
    int status = 0;

    for (size_t i = 0; i < policy->linears.all.count; i++)
        groups[i] =
            fused_group_of(policy->linears.all.items[i].name, policy->source->config, &arena);
    for (size_t i = 0; i < policy->options->choices.count && !status; i++) {
        const struct choice *choice = &policy->options->choices.items[i];
        struct pattern *pattern = pattern_compile(choice->pattern, err);
        if (!pattern)
            status = -1;
        else if (!apply_choice(policy, choice, pattern, groups, reporter) &&
                 !matches_some_module(policy->source, pattern))
            status = refuse(err,
                            "%s '%s' matches no module; a pattern must match a whole name, as "
                            "'*.%s' matches %s",
                            choice->flag, choice->pattern, last_part(example, '.'), example);
        pattern_free(pattern);
    }
    arena_free(&arena);
    return status;
}

/* ---- The intents ---- */

static int check_intents(const struct policy *policy, struct error *err)
{
    bool quantizes_any = false;

    for (size_t i = 0; i < policy->linears.all.count; i++) {
        const struct linear *linear = &policy->linears.all.items[i];
        const struct scheme *scheme = policy->intents[i].scheme;
        quantizes_any |= scheme != NULL;
        if (scheme && !scheme_features(scheme))
            return refuse(err,
                          "%s: %s is to be %s, which no server is known to load; use --scheme w8a8",
                          policy->source->path, linear->name, scheme->name);
        if (scheme && linear->cols > MAX_ROW_VALUES)
            return refuse(err, "%s: %s has rows over the limit of %u values; --skip it",
                          linear->tensor->data->file->path, linear->name, MAX_ROW_VALUES);
    }
    if (!quantizes_any)
        return refuse(err,
                      "%s: every layer is skipped or must stay float; for float output use "
                      "`requant convert`",
                      policy->source->path);
    return 0;
}

/* Huawei's recipe for a static model with experts. Those cannot be static, and a server may give
 * all MLPs one scheme, so only attention is. Such a server takes an MTP layer either like the
 * others or wholly in float; where there are no ranges for it, that leaves float. */
static void apply_moe_recipe(struct policy *policy, struct reporter *reporter)
{
    const struct plan_options *options = policy->options;
    const struct server *server = server_of(&policy->target);
    bool wants_float_mtp = !server->mixes_schemes &&
                           (is_static(options->scheme) || is_static(options->beside_experts)) &&
                           !policy->is_repack && !options->calibrates_mtp;
    bool has_float_mtp = false;

    for (size_t i = 0; i < policy->linears.all.count; i++) {
        const char *name = policy->linears.all.items[i].name;
        struct decision *intent = &policy->intents[i];
        if (!intent->scheme || intent->reason == REASON_CHOSEN)
            continue;
        if (wants_float_mtp && is_mtp(name, policy->source->config))
            *intent = (struct decision){ NULL, REASON_MTP };
        else if (is_static(intent->scheme) && !is_attention(name))
            *intent = (struct decision){ DEFAULT_SCHEME, REASON_MOE };
        has_float_mtp |= intent->reason == REASON_MTP;
    }
    if (has_float_mtp)
        report_note(reporter,
                    "the prediction layer stays float: it is not calibrated, and %s "
                    "cannot mix dynamic attention with static",
                    server->title);
}

static void keep_float_for_server(struct policy *policy, struct reporter *reporter)
{
    const struct server *server = server_of(&policy->target);
    struct name_list kept = { 0 };

    for (size_t i = 0; i < policy->linears.all.count && server->needs_float; i++) {
        const char *name = policy->linears.all.items[i].name;
        if (policy->intents[i].scheme && server->needs_float(policy->source->config, name)) {
            policy->intents[i] = (struct decision){ NULL, REASON_SERVER };
            name_list_add(&kept, name);
        }
    }
    if (kept.count)
        report_note(reporter, "these stay float, as %s takes no scales for them: %s", server->title,
                    kept.text);
}

/* Experts that are served as slabs load only as dynamic W8A8. */
static void keep_slabs_loadable(struct policy *policy, struct reporter *reporter)
{
    const struct plan_options *options = policy->options;
    bool is_served = options->format == FORMAT_COMPRESSED_TENSORS &&
                     server_of(&options->target)->takes_int8_slabs;
    uint64_t kept = 0;

    if (!expert_layout_of(policy->source->config)->is_served_as_slabs)
        return;
    for (size_t i = 0; i < policy->linears.all.count; i++) {
        const struct linear *linear = &policy->linears.all.items[i];
        struct decision *intent = &policy->intents[i];
        /* A static default is made dynamic later. */
        bool is_dynamic = intent->scheme == DEFAULT_SCHEME ||
                          (is_static(intent->scheme) && intent->reason != REASON_CHOSEN);
        if (!intent->scheme || !experts_prefix(linear->name) || (is_served && is_dynamic))
            continue;
        *intent = (struct decision){ NULL, REASON_SERVER };
        kept += linear->rows * linear->cols;
    }
    if (kept)
        report_warning(reporter,
                       "the experts stay float (%.0f%% of the parameters): they have biases, and "
                       "requant can write them in 8 bits only for --engine vllm with --scheme "
                       "w8a8. `requant convert` gives nearly the same size with no error",
                       100 * (double)kept / (double)checkpoint_parameters(policy->source));
}

/* Each step overrides those before it. */
static int form_intents(struct policy *policy, struct reporter *reporter, struct error *err)
{
    const char *example = NULL;
    bool has_experts = false;

    for (size_t i = 0; i < policy->linears.all.count; i++) {
        const struct linear *linear = &policy->linears.all.items[i];
        has_experts |= experts_prefix(linear->name) > 0;
        if (linear->role != ROLE_PROJECTION)
            continue;
        policy->intents[i].scheme = scheme_by_default(policy->options, linear->name);
        if (policy->is_repack && follow_source(policy, i, err))
            return -1;
        if (!example)
            example = linear->name;
    }
    if (!policy->is_repack && !skips_all_experts(policy))
        follow_recipe(policy, reporter);
    if (!policy->is_repack)
        keep_neighbours_float(policy->source, &policy->linears, policy->intents, reporter);
    keep_float_for_server(policy, reporter);
    if (example && apply_choices(policy, example, reporter, err))
        return -1;
    keep_slabs_loadable(policy, reporter);
    if (report_unrecognised(policy->source, &policy->linears, policy->intents, reporter, err) ||
        four_bit_settle(policy, reporter, err) || check_intents(policy, err))
        return -1;
    if (has_experts)
        apply_moe_recipe(policy, reporter);
    raises_apply(policy);
    return 0;
}

/* Whether a conversion may have to split the experts, or to stack them. */
static bool may_move_experts(const struct policy *policy)
{
    const tensor_list *tensors = &policy->source->tensors;

    if (!server_needs_split_experts(&policy->options->target, policy->source->config))
        return expert_layout_of(policy->source->config) != &usual_expert_layout;
    for (size_t i = 0; i < tensors->count; i++)
        if (is_fused_experts(tensors->items[i].name, tensors->items[i].shape))
            return true;
    return false;
}

struct policy *policy_make(const struct plan_options *options, const struct checkpoint *source,
                           struct reporter *reporter, struct error *err)
{
    struct policy *policy = allocate(1, sizeof *policy);
    int status = 0;

    policy->options = options;
    policy->source = source;
    policy->target = target_serving(options->target, source->config);
    policy->dtype = output_dtype_for(options, source);
    policy->is_repack = options->method == METHOD_RTN && can_repack(options, source);
    if (options->scheme || may_move_experts(policy))
        status = linears_find(&policy->linears, source, err);
    policy->intents = allocate(policy->linears.all.count, sizeof *policy->intents);
    policy->source_grids = allocate(policy->linears.all.count, sizeof *policy->source_grids);
    if (status || (options->scheme && form_intents(policy, reporter, err))) {
        policy_free(policy);
        return NULL;
    }
    return policy;
}

void policy_free(struct policy *policy)
{
    if (!policy)
        return;
    free(policy->intents);
    free(policy->source_grids);
    linears_free(&policy->linears);
    free(policy);
}

/* ---- The decisions ---- */

static size_t index_of(const struct policy *policy, const char *linear_name)
{
    const struct linear *linear = table_get(&policy->linears.by_name, linear_name);

    assert(linear);
    return (size_t)(linear - policy->linears.all.items);
}

const struct scheme *intended_scheme(const struct policy *policy, const char *linear_name)
{
    return policy->intents[index_of(policy, linear_name)].scheme;
}

/* The errors cannot show the clipping of what other text will bring, so where the input has a long
 * tail, static must be all but free. */
static bool is_error_too_high(const char *linear_name, const struct input_errors *errors)
{
    if (has_long_tail(linear_name))
        return errors->with_static > 1.1f * errors->with_dynamic;
    return errors->with_static > fmaxf(0.08f, 2 * errors->with_dynamic);
}

static struct decision give_way(const struct policy *policy, enum reason reason)
{
    bool can_mix = target_mixes_schemes(&policy->target);

    return (struct decision){ can_mix ? DEFAULT_SCHEME : NULL, reason };
}

/* Static takes more bytes than dynamic, and fewer than float. */
static const struct input_errors *guess_errors(const struct policy *policy, const char *linear_name)
{
    static const struct input_errors none = { 0, 0 }, high = { 1, 0 };

    return has_long_tail(linear_name) && !target_mixes_schemes(&policy->target) ? &high : &none;
}

struct decision decide(const struct policy *policy, const char *linear_name,
                       const struct input_errors *measured)
{
    size_t index = index_of(policy, linear_name);
    struct decision intent = policy->intents[index];
    bool has_source_grid = policy->source_grids[index].scale != 0;

    if (!is_static(intent.scheme))
        return intent;
    if (!measured)
        return has_source_grid ? intent : give_way(policy, REASON_NOT_MEASURED);
    /* The size is settled by now, so no more can become float. */
    if (policy->options->max_size && !target_mixes_schemes(&policy->target))
        measured = guess_errors(policy, linear_name);
    if (!is_error_too_high(linear_name, measured))
        return intent;
    if (server_needs_static(&policy->target, policy->source->config, linear_name))
        return (struct decision){ intent.scheme, REASON_PINNED };
    if (intent.reason == REASON_CHOSEN || has_source_grid)
        return intent;
    return give_way(policy, REASON_ERROR_TOO_HIGH);
}

struct decision guess_decision(const struct policy *policy, const char *linear_name)
{
    if (!policy->options->calibrates_mtp && is_mtp(linear_name, policy->source->config))
        return decide(policy, linear_name, NULL);
    return decide(policy, linear_name, guess_errors(policy, linear_name));
}
