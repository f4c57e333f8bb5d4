#include "src/policy/four_bit.h"

#include <inttypes.h>

#include "src/policy/recipes.h"

/* Kernels take eight codes at a time, and W4A8's scale_bias cuts a row in 16. */
enum { ROWS_STEP = 8, W4A8_COLUMNS_STEP = 16 };

static size_t objections_to(const struct plan_options *options, json_object *config,
                            const struct scheme *scheme, bool is_expert)
{
    struct target target = target_serving(options->target, config);

    return target_objections(&target,
                             (struct folder_traits){ config, options->format,
                                                     linear_features(scheme, is_expert, false) });
}

/* With rounding, the user would not expect a calibration that the target can do without. */
static const struct scheme *scheme_beside_w4a8(const struct plan_options *options,
                                               const struct checkpoint *source, bool may_be_static)
{
    struct target target = target_serving(options->target, source->config);
    struct folder_traits traits = { source->config, options->format, 0 };
    bool wants_static = may_be_static && options->method != METHOD_RTN &&
                        recipe_for(source->config, options->format).is_static_with_w4a8;
    const struct scheme *scheme = target_best_scheme(
        &target, traits, wants_static ? scheme_with(CODE_INT8, CODE_INT8, true) : DEFAULT_SCHEME,
        may_be_static);

    return is_static(scheme) ? scheme : DEFAULT_SCHEME;
}

void four_bit_choose_layers(struct plan_options *options, const struct checkpoint *source,
                            bool may_be_static)
{
    const struct scheme *scheme = options->scheme;
    json_object *config = source->config;

    if (!has_codes(scheme, CODE_INT4) || !config_experts(config))
        return;
    options->is_for_experts = objections_to(options, config, scheme, true) <
                              objections_to(options, config, scheme, false);
    if (is_w4a8(scheme))
        options->beside_experts = scheme_beside_w4a8(options, source, may_be_static);
}

/* Whether the user asks for this row of W4A16, or else no other suits the target better. */
static bool is_candidate(const struct plan_options *options, json_object *config,
                         const struct scheme *row)
{
    if (!has_groups(row))
        return false;
    if (options->group_size)
        return row->weights.block.cols == options->group_size;
    for (const struct scheme *other = schemes; other->name; other++)
        if (has_groups(other) &&
            objections_to(options, config, other, true) < objections_to(options, config, row, true))
            return false;
    return true;
}

static bool holds_codes_of(const struct checkpoint *source, const struct scheme *scheme)
{
    for (size_t i = 0; i < source->tensors.count; i++)
        if (can_keep_codes(source, &source->tensors.items[i], scheme))
            return true;
    return false;
}

bool four_bit_keeps_codes(const struct plan_options *options, const struct checkpoint *source)
{
    if (!has_groups(options->scheme))
        return is_w4a8(options->scheme) && holds_codes_of(source, options->scheme);
    for (const struct scheme *row = schemes; row->name; row++)
        if (is_candidate(options, source->config, row) && holds_codes_of(source, row))
            return true;
    return false;
}

/* The first W4A16 linear that has a group left over at this size, or NULL. */
static const struct linear *first_uneven(const struct policy *policy, uint64_t group_size)
{
    for (size_t i = 0; i < policy->linears.all.count; i++)
        if (has_groups(policy->intents[i].scheme) && policy->linears.all.items[i].cols % group_size)
            return &policy->linears.all.items[i];
    return NULL;
}

/* The largest size that holds the source's codes; failing that, the largest that divides the rows;
 * failing that, the smallest. */
static const struct scheme *choose_groups(const struct policy *policy)
{
    const struct scheme *dividing = NULL, *smallest = NULL;

    for (const struct scheme *row = schemes; row->name; row++) {
        if (!is_candidate(policy->options, policy->source->config, row))
            continue;
        smallest = row;
        if (first_uneven(policy, row->weights.block.cols))
            continue;
        if (policy->is_repack && holds_codes_of(policy->source, row))
            return row;
        dividing = dividing ? dividing : row;
    }
    return dividing ? dividing : smallest;
}

static int check_shape(const struct policy *policy, const struct linear *linear,
                       const struct scheme *scheme, struct error *err)
{
    uint64_t step = has_groups(scheme) ? scheme->weights.block.cols : W4A8_COLUMNS_STEP;

    if (linear->rows % ROWS_STEP == 0 && linear->cols % step == 0)
        return 0;
    return refuse(err,
                  "%s: %s is [%" PRIu64 ", %" PRIu64 "], and %s needs a multiple of [%d, %" PRIu64
                  "]; use %s--layer to give it another scheme, or --skip it",
                  policy->source->path, linear->name, linear->rows, linear->cols, scheme->name,
                  ROWS_STEP, step, policy->options->group_size ? "another --group-size, " : "");
}

/* As in Huawei's and Hygon's recipes. MindIE has no other way. */
static void keep_mtp_8_bit(struct policy *policy)
{
    for (size_t i = 0; i < policy->linears.all.count; i++) {
        struct decision *intent = &policy->intents[i];
        if (is_w4a8(intent->scheme) && intent->reason != REASON_CHOSEN &&
            is_mtp(policy->linears.all.items[i].name, policy->source->config))
            intent->scheme = DEFAULT_SCHEME;
    }
}

int four_bit_settle(struct policy *policy, struct reporter *reporter, struct error *err)
{
    const struct plan_options *options = policy->options;
    const struct scheme *grouped = choose_groups(policy);
    bool has_int4 = false;

    if (has_codes(options->scheme, CODE_INT4) &&
        expert_layout_of(policy->source->config)->is_served_as_slabs)
        return refuse(err,
                      "%s: its experts have biases, and requant cannot write those in 4 bits; "
                      "serve the release as it is, or use --scheme w8a8",
                      policy->source->path);
    keep_mtp_8_bit(policy);
    for (size_t i = 0; i < policy->linears.all.count; i++) {
        struct decision *intent = &policy->intents[i];
        if (!has_codes(intent->scheme, CODE_INT4))
            continue;
        has_int4 = true;
        if (has_groups(intent->scheme)) {
            intent->scheme = grouped;
            policy->group_size = grouped->weights.block.cols;
        }
        if (check_shape(policy, &policy->linears.all.items[i], intent->scheme, err))
            return -1;
    }
    if (options->is_for_experts && !has_int4)
        return refuse(
            err,
            "%s: %s is for routed experts, and --skip or --layer leaves it none, as a pattern for "
            "part of an expert applies to all those of its layer; use --scheme w8a8",
            policy->source->path, options->scheme->name);
    if (options->is_for_experts)
        report_note(reporter, "only routed experts are %s; other projections are %s",
                    options->scheme->name, scheme_name(options->beside_experts));
    return 0;
}
