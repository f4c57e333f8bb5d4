#include "src/plan/planner.h"

#include "formats/dialects/ascend.h"
#include "src/calibrate/goals.h"
#include "src/plan/cache_scales.h"
#include "src/plan/experts.h"
#include "src/plan/folds.h"
#include "src/plan/format.h"
#include "src/policy/four_bit.h"

static bool is_bias_of_quantized(const struct plan *plan, const struct tensor *tensor)
{
    const struct planned_linear *planned =
        ends_with(tensor->name, ".bias") ? plan_linear(plan, module_of(tensor->name).text) : NULL;

    return planned && planned->scheme;
}

/* F32 tensors in a 16-bit model are F32 on purpose. Routers are in any model: narrowing one
 * changes which experts it picks. */
static enum dtype output_dtype(const struct plan *plan, const struct tensor *tensor,
                               bool is_f32_model)
{
    enum dtype stored = tensor->data->dtype;
    bool was_widened =
        is_ascend_format(plan->source->dialect.format) && ends_with(tensor->name, ".bias");

    if (format_of(plan)->has_f32_biases && is_bias_of_quantized(plan, tensor))
        return DTYPE_F32;
    if (tensor->scale || is_half(stored) ||
        (stored == DTYPE_F32 && (is_f32_model || was_widened) && !is_router_tensor(tensor->name)))
        return plan->dtype;
    return stored;
}

/* The piece has all but its recipe, and reads the source. */
static void add_unquantized(struct plan *plan, struct piece piece)
{
    const struct server *server = server_of(&plan->options->target);

    plan_choose_values(plan, &piece, piece.name);
    bool is_unchanged = piece.dtype == piece.tensor->data->dtype && !piece.fold;
    piece.recipe = is_unchanged ? RECIPE_COPY : RECIPE_CAST;
    if (server->tensor_name)
        piece.name = server->tensor_name(piece.name, &plan->arena);
    array_push(&plan->tensors, piece);
}

static struct piece piece_of(const struct tensor *tensor, enum dtype dtype, const struct fold *fold)
{
    return (struct piece){
        .name = tensor->name, .shape = tensor->shape, .dtype = dtype, .tensor = tensor, .fold = fold
    };
}

static void add_linear(struct plan *plan, const struct planned_linear *planned,
                       enum dtype float_dtype)
{
    const struct linear *linear = planned->linear;

    if (planned->scheme) {
        format_of(plan)->add_linear(plan, planned);
        plan->widest_row = MAX(plan->widest_row, linear->cols);
        return;
    }
    struct piece piece = piece_of(linear->tensor, float_dtype, fold_of(planned));
    piece.name = arena_printf(&plan->arena, "%s.weight", linear->name);
    piece.shape = SHAPE(&plan->arena, linear->rows, linear->cols);
    piece.first_row = linear->first_row;
    add_unquantized(plan, piece);
}

static int add_tensors(struct plan *plan, const struct expert_output *experts, struct error *err)
{
    bool is_f32_model = checkpoint_dtype(plan->source) == DTYPE_F32;
    const struct planned_linear *next = plan->linears, *end = next + plan->linear_count;

    for (size_t i = 0; i < plan->source->tensors.count; i++) {
        const struct tensor *tensor = &plan->source->tensors.items[i];
        enum dtype dtype = output_dtype(plan, tensor, is_f32_model);
        bool is_whole = !table_get(&experts->joined_biases, tensor->name);

        for (; next < end && next->linear->whole == tensor; next++) {
            is_whole = keeps_stack_of(experts, next->linear);
            if (is_whole)
                continue;
            if (!is_joined(experts, next->linear))
                add_linear(plan, next, dtype);
            else if (add_joined(plan, experts, next, err))
                return -1;
            if (add_cache_scales(plan, next, err))
                return -1;
        }
        if (is_whole)
            add_unquantized(plan,
                            piece_of(tensor, dtype, table_get(&plan->vector_folds, tensor->name)));
    }
    return 0;
}

static void add_tied_head(struct plan *plan, const struct tensor *embedding,
                          struct reporter *reporter)
{
    const struct checkpoint *source = plan->source;
    const char *head = tied_head_of(embedding->name);

    if (!head || table_get(&source->by_name, head) || !config_ties_embeddings(source->config))
        return;
    enum dtype dtype = output_dtype(plan, embedding, checkpoint_dtype(source) == DTYPE_F32);
    struct piece piece = piece_of(embedding, dtype, NULL);
    piece.name = head;
    add_unquantized(plan, piece);
    if (plan->unties_head)
        report_note(reporter, "rotation unties lm_head from the embedding, which adds %s",
                    size_text(shape_elements(embedding->shape) * dtype_bytes(dtype)).text);
}

/* vllm-ascend gives DeepSeek-V4's MTP layer the model's embedding and head only if the folder is
 * FP8. DSpark's draft layers, which have no e_proj, need no copies. */
static void add_mtp_copies(struct plan *plan)
{
    static const char *const copies[][2] = { { "embed.weight", "mtp.0.emb.tok_emb.weight" },
                                             { "head.weight", "mtp.0.head.weight" } };
    const struct checkpoint *source = plan->source;
    struct target serving = target_serving(plan->options->target, source->config);

    if ((serving.engine != ENGINE_VLLM_ASCEND && !is_ascend_format(plan->options->format)) ||
        !table_get(&source->by_name, "mtp.0.e_proj.weight"))
        return;
    for (size_t i = 0; i < COUNT_OF(copies); i++) {
        const struct tensor *tensor = table_get(&source->by_name, copies[i][0]);
        if (!tensor || table_get(&source->by_name, copies[i][1]))
            continue;
        enum dtype dtype = output_dtype(plan, tensor, checkpoint_dtype(source) == DTYPE_F32);
        add_unquantized(plan, piece_of(tensor, dtype, NULL));
        plan->tensors.items[plan->tensors.count - 1].name = copies[i][1];
    }
}

static int check_names(const struct plan *plan, struct error *err)
{
    struct table names = { 0 };
    int status = 0;

    for (size_t i = 0; i < plan->tensors.count && !status; i++)
        if (table_add(&names, plan->tensors.items[i].name, plan))
            status = refuse(err,
                            "%s: already has a tensor %s, which the output needs for its own; "
                            "--skip that layer",
                            plan->source->path, plan->tensors.items[i].name);
    table_free(&names);
    return status;
}

static void add_config(struct plan *plan)
{
    const struct target *target = &plan->options->target;
    json_object *config = config_for_floats(plan->source->config, plan->dtype);
    bool is_quantized = plan->options->scheme;

    if (plan->unties_head && config_ties_embeddings(config_of_text_model(config)))
        json_set_flag(config_of_text_model(config), "tie_word_embeddings", false);
    if (plan->unties_head && config_ties_embeddings(config))
        json_set_flag(config, "tie_word_embeddings", false);
    /* Without the key, vLLM takes DeepSeek-V4's experts for FP4 and misnames their scales. */
    if (is_quantized && (json_member(plan->source->config, "expert_dtype") ||
                         config_is_family(config, LIST("deepseek_v4*"))))
        json_set_string(config, "expert_dtype", "fp8");

    if (server_of(target)->edit_config)
        server_of(target)->edit_config(config, plan->dtype, target);
    if (is_quantized)
        format_of(plan)->describe(plan, config);
    if (is_quantized || plan->source->config)
        plan_add_text(plan, CONFIG_NAME, arena_printf(&plan->arena, "%s\n", json_pretty(config)));
    json_object_put(config);
}

static void decide_measured(struct plan *plan, struct reporter *reporter)
{
    const struct model *model = plan->statistics->model;
    struct name_list pinned = { 0 };

    for (size_t i = 0; i < model->inputs.count; i++) {
        const struct linear_input *input = model->inputs.items[i];
        for (size_t k = 0; k < input->consumer_count; k++) {
            const char *name = input->consumers[k]->linear->name;
            struct decision decision =
                decide_at(plan->policy, input->consumers[k], outcomes_at(plan, i));
            plan_linear(plan, name)->scheme = decision.scheme;
            plan_linear(plan, name)->reason = decision.reason;
            if (decision.reason == REASON_PINNED)
                name_list_add(&pinned, name);
        }
    }
    if (pinned.count)
        report_warning(reporter,
                       "static scales give a large error in %s, but %s cannot load these in "
                       "float; check the result with `requant eval`, or use --scheme w8a8",
                       pinned.text, server_of(&plan->options->target)->title);
}

static void plan_linears(struct plan *plan, struct reporter *reporter)
{
    const struct policy *policy = plan->policy;

    plan->linear_count = policy->linears.all.count;
    plan->linears = arena_allocate(&plan->arena, plan->linear_count, sizeof *plan->linears);
    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct linear *linear = &policy->linears.all.items[i];
        struct decision decision = plan->awaits_statistics ? guess_decision(policy, linear->name)
                                                           : decide(policy, linear->name, NULL);
        plan->linears[i] = (struct planned_linear){ linear, decision.scheme, decision.reason,
                                                    .input_grid = policy->source_grids[i] };
    }
    if (plan->statistics && plan->options->scheme) {
        decide_measured(plan, reporter);
        assign_folds(plan, reporter);
    }
}

static int check_schemes(const struct plan *plan, struct error *err)
{
    const struct output_format *format = format_of(plan);
    enum code cache = plan->options->cache_code;

    if (cache && cache != format->cache_code)
        return refuse(err,
                      "%s, which this scheme needs here, have no %s cache; use another --scheme, "
                      "or no --kv-cache",
                      format->plural, cache_code_names[cache]);
    for (size_t i = 0; i < plan->policy->linears.all.count; i++) {
        const struct scheme *scheme = plan->policy->intents[i].scheme;
        if (scheme && !format->has_scheme(scheme))
            return refuse(
                err, "%s: %s is %s, which %s do not have; add --scheme w8a8 to round it to INT8",
                plan->source->path, plan->policy->linears.all.items[i].name,
                has_codes(scheme, CODE_E4M3) ? "FP8" : scheme->name, format->plural);
    }
    return 0;
}

static void report_codes(const struct plan *plan, struct reporter *reporter)
{
    struct name_list rounded = { 0 }, widened = { 0 };
    size_t kept = 0;

    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct linear *linear = plan->linears[i].linear;
        const struct scheme *scheme = plan->linears[i].scheme;
        if (!linear->tensor->scale)
            continue;
        if (!scheme)
            name_list_add(&widened, linear->name);
        else if (can_keep_codes(plan->source, linear->tensor, scheme))
            kept++;
        else
            name_list_add(&rounded, linear->name);
    }
    if (kept)
        report_note(reporter, "repacked with their own codes: %zu layer%s", kept, plural(kept));
    if (widened.count)
        report_note(reporter, "quantized in the source, and written as float: %s", widened.text);
    if (rounded.count)
        report_warning(reporter,
                       "rounded again, which adds error, as the output has another type of code or "
                       "other symmetric scales: %s; the model's float weights, if there are any, "
                       "would give a better result",
                       rounded.text);
}

/* Says what the output keeps of a quantized source, and what it does not. */
static void report_source_changes(const struct plan *plan, struct reporter *reporter)
{
    if (plan->policy->is_repack)
        report_codes(plan, reporter);
    else if (has_codes(plan->options->scheme, CODE_INT4) && plan->source->dialect.has_packed_codes)
        report_warning(
            reporter,
            "the source's packed weights are decoded and rounded again, which adds error; %s",
            four_bit_keeps_codes(plan->options, plan->source)
                ? "--method rtn would keep them exactly"
                : "this scheme cannot hold their codes");
    if (plan->source->dialect.format && !plan->options->cache_code &&
        dialect_quantizes_cache(&plan->source->dialect))
        report_warning(reporter, "the source's KV-cache scales are left out, so the output is "
                                 "served with a 16-bit cache; --kv-cache makes new ones");
    if (ascend_is_rotated(&plan->source->dialect) && !carries_settings(plan))
        report_warning(reporter,
                       "the source's description names a rotation for draft models (is_rot_used, "
                       "optional.quarot), which the output does not keep; serve it without "
                       "speculative decoding, or use --format ascend and no --method best");
}

static int build(struct plan *plan, const struct side_files *side, struct reporter *reporter,
                 struct error *err)
{
    if (check_schemes(plan, err))
        return -1;
    plan_linears(plan, reporter);
    report_source_changes(plan, reporter);

    struct expert_output experts = expert_output_make(plan, reporter);
    int status = add_tensors(plan, &experts, err);
    expert_output_free(&experts);
    if (status)
        return -1;
    if (format_of(plan)->stores_tied_head || plan->unties_head)
        for (size_t i = 0; i < plan->source->tensors.count; i++)
            add_tied_head(plan, &plan->source->tensors.items[i], reporter);
    add_mtp_copies(plan);
    plan->shard_stem = format_of(plan)->shard_stem ? format_of(plan)->shard_stem(plan) : "model";
    if (!plan->tensors.count)
        return refuse(err, "%s: holds no weights; check the path", plan->source->path);
    if (check_names(plan, err) ||
        plan_add_shards(plan, format_of(plan)->numbers_lone_shard, reporter, err))
        return -1;
    for (size_t i = 0; i < side->count; i++)
        plan_add_copy(plan, &side->files[i]);
    plan_add_index(plan);
    add_config(plan);
    return 0;
}

struct plan *plan_make(const struct plan_inputs *inputs, struct reporter *reporter,
                       struct error *err)
{
    struct plan *plan = allocate(1, sizeof *plan);

    plan->source = inputs->source;
    plan->options = inputs->options;
    plan->statistics = inputs->statistics;
    plan->encoded = inputs->encoded;
    plan->awaits_statistics = inputs->awaits_statistics;
    plan->unties_head = inputs->rotates_stream;
    plan->dtype = output_dtype_for(plan->options, plan->source);
    plan->policy = policy_make(plan->options, plan->source, reporter, err);
    if (!plan->policy || build(plan, inputs->side, reporter, err)) {
        plan_free(plan);
        return NULL;
    }
    return plan;
}
