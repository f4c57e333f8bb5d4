/* msModelSlim's two layouts, for MindIE and vllm-ascend. docs/formats.md has the formulas. */
#include <stdlib.h>
#include <string.h>

#include "formats/dialects/ascend.h"
#include "quant/int4.h"
#include "src/plan/format.h"

static bool is_legacy(const struct plan *plan)
{
    return plan->options->format == FORMAT_ASCEND_LEGACY;
}

static bool has_scheme(const struct scheme *scheme)
{
    return !text_is(ascend_type(scheme), ascend_type(NULL));
}

static void add_static_parts(struct plan *plan, const struct planned_linear *planned,
                             enum dtype float_dtype)
{
    const struct linear *linear = planned->linear;
    struct arena *arena = &plan->arena;
    const struct affine *grid = &planned->input_grid;
    const char *bias = arena_printf(arena, "%s.bias", linear->name);
    struct shape per_row = SHAPE(arena, linear->rows);

    format_add_number(plan, planned, "input_scale", float_dtype, grid->scale);
    format_add_number(plan, planned, "input_offset", float_dtype, grid->zero_point);
    format_add_companion(plan, planned, "deq_scale", RECIPE_OUTPUT_SCALES,
                         plan->dtype == DTYPE_F16 ? DTYPE_I64 : DTYPE_F32, per_row)
        ->input_grid = grid;

    struct piece *piece =
        format_add_companion(plan, planned, "quant_bias", RECIPE_INTEGER_BIAS, DTYPE_I32, per_row);
    piece->input_grid = grid;
    piece->tensor = table_get(&plan->source->by_name, bias);
    piece->first_row = 0;
    piece->fold = table_get(&plan->vector_folds, bias);
    if (piece->tensor)
        plan_choose_values(plan, piece, bias);
}

/* Tensor parallelism gives each device a share of such a linear's columns, which needs the
 * scale_bias of that share. */
static uint64_t scale_bias_columns(const char *linear)
{
    return split_of(linear) == SPLIT_COLUMNS ? SCALE_BIAS_SHARES : 1;
}

static void add_int4_codes(struct plan *plan, const struct planned_linear *planned)
{
    const struct linear *linear = planned->linear;
    struct piece *codes = format_add_codes(plan, planned, "weight", DTYPE_I8);
    uint64_t biases = is_w4a8(planned->scheme) ? scale_bias_columns(linear->name) : 0;

    codes->shape = SHAPE(&plan->arena, linear->rows / 2, linear->cols);
    codes->pack = pack_int4_rows;
    codes->pairs_rows = true;
    codes->sums_codes = biases == 1;
    codes->is_read_again |= biases > 1;
    if (biases)
        format_add_encoded(plan, planned, "scale_bias",
                           biases > 1 ? RECIPE_SCALE_BIASES : RECIPE_ROW_SCALE_BIAS, DTYPE_F32,
                           biases);
}

/* msModelSlim's newer writer leaves weight_scale and weight_offset out of static linears. The
 * loaders declare them, so we do not; but vllm-ascend's for W8A8S declares none. */
static void add_linear(struct plan *plan, const struct planned_linear *planned)
{
    const struct scheme *scheme = planned->scheme;
    enum dtype float_dtype = is_legacy(plan) || has_groups(scheme) ? plan->dtype : DTYPE_F32;

    if (has_codes(scheme, CODE_INT4))
        add_int4_codes(plan, planned);
    else
        format_add_codes(plan, planned, "weight", DTYPE_I8)->sums_codes = is_static(scheme);
    if (!is_sparse(scheme)) {
        struct shape scales = format_add_scales(plan, planned, "weight_scale", float_dtype);
        format_add_companion(plan, planned, "weight_offset", RECIPE_ZEROS, float_dtype, scales);
    }
    if (is_static(scheme))
        add_static_parts(plan, planned, float_dtype);
}

/* The offsets stay 0: vllm-ascend adds them as it fills the cache, but not as it decodes. */
static void add_cache_scales(struct plan *plan, const struct planned_linear *keys,
                             const float *peaks)
{
    size_t width = keys->linear->rows;
    float *scales = allocate_floats(width), *zeros = allocate(width, sizeof *zeros);

    for (size_t half = 0; half < CACHE_HALVES; half++) {
        for (size_t i = 0; i < width; i++)
            scales[i] = symmetric_scale(peaks[half * width + i], INT8_MAX, precision_of(plan));
        format_add_beside(plan, keys, cache_names[CODE_INT8][half].scale, scales, width);
        format_add_beside(plan, keys, cache_names[CODE_INT8][half].offset, zeros, width);
    }
    free(zeros);
    free(scales);
}

static struct scheme_use schemes_in(const struct plan *plan)
{
    struct scheme_use use = { 0 };

    for (size_t i = 0; i < plan->linear_count; i++)
        scheme_use_add(&use, plan->linears[i].scheme, plan->linears[i].linear->name,
                       plan->source->config);
    return use;
}

static const char *shard_stem(struct plan *plan)
{
    return is_legacy(plan) ? arena_printf(&plan->arena, "quant_model_weight_%s",
                                          ascend_config_type(main_scheme(schemes_in(plan))))
                           : "quant_model_weights";
}

static const char *type_of_tensor(const struct plan *plan, const char *name)
{
    const struct planned_linear *planned = plan_linear(plan, module_of(name).text);

    if (starts_with(last_part(name, '.'), "kv_cache_"))
        return ASCEND_CACHE_TYPE;
    return ascend_type(planned && !ends_with(name, ".bias") ? planned->scheme : NULL);
}

static void add_description(struct plan *plan, const struct scheme *scheme)
{
    /* An embedding model's names lack "model.". vLLM adds that to the weights' names, and then
     * looks those up here. */
    bool lacks_prefix = table_get(&plan->source->by_name, "embed_tokens.weight");
    struct text_stream stream;

    description_begin(&stream,
                      (struct description){
                          .scheme = scheme,
                          .group_size = plan->policy->group_size,
                          .is_legacy = is_legacy(plan),
                          .has_int8_cache = plan->options->cache_code == CODE_INT8,
                          .carried = carries_settings(plan) ? plan->source->dialect.rules : NULL,
                      });
    for (size_t i = 0; i < plan->shard_count; i++) {
        const struct planned_file *shard = &plan->files.items[i];
        for (size_t k = 1; k < shard->piece_count; k++) {
            const char *name = shard->pieces[k].name;
            description_add(&stream, name, type_of_tensor(plan, name));
            if (lacks_prefix && matches_any(name, LIST("embed_tokens.*", "layers.*", "norm.*")))
                description_add(&stream, arena_printf(&plan->arena, "model.%s", name),
                                type_of_tensor(plan, name));
        }
    }
    plan_add_text(plan,
                  is_legacy(plan) ? arena_printf(&plan->arena, "quant_model_description_%s.json",
                                                 ascend_config_type(scheme))
                                  : ASCEND_DESCRIPTION,
                  description_finish(&stream, &plan->arena));
}

static void describe(struct plan *plan, json_object *config)
{
    struct scheme_use use = schemes_in(plan);

    add_description(plan, main_scheme(use));
    servers_state_schemes(config, plan->dtype, use);
    if (is_legacy(plan) && config_is_family(config, LIST("deepseek_v[23]")))
        json_set_string(config, "model_type", LEGACY_DEEPSEEK);
}

/* ---- What loaders demand ---- */

static void check_static_parts(const struct folder_view *view, const struct stored_linear *linear)
{
    const struct stored_tensor *deq = shards_find(view->stored, linear->name, ".deq_scale");
    struct shape one = { 1, (uint64_t[]){ 1 } }, per_row = { 1, linear->weight->shape.dims };
    enum dtype dtype = config_dtype(view->config),
               wanted = dtype == DTYPE_BF16 ? DTYPE_F32 : DTYPE_I64;

    expect_part(view, linear, ".input_scale", one, FLOAT_DTYPES);
    expect_part(view, linear, ".input_offset", one, FLOAT_DTYPES | DTYPE_BIT(DTYPE_I8));
    expect_part(view, linear, ".quant_bias", per_row, DTYPE_BIT(DTYPE_I32));
    expect_part(view, linear, ".deq_scale", per_row, DTYPE_BIT(DTYPE_F32) | DTYPE_BIT(DTYPE_I64));
    if (deq && is_half(dtype) && deq->dtype != wanted)
        problem(view->findings,
                "%s is %s, but a %s model needs %s, and would give garbage; restore the dtype in "
                "config.json, or repack with `requant quantize --dtype`",
                deq->name, dtype_name(deq->dtype), torch_dtype_name(dtype), dtype_name(wanted));
}

/* A byte holds a code of each of two rows. Pairing checks the scales. */
static void check_int4_parts(const struct folder_view *view, const struct stored_linear *linear)
{
    const struct stored_tensor *bias = shards_find(view->stored, linear->name, ".scale_bias");
    uint64_t rows = 2 * linear->weight->shape.dims[0];
    uint64_t dims[] = { rows, scale_bias_columns(linear->name) };

    if (!is_w4a8(linear->claim.scheme))
        return;
    if (dims[1] > 1 && bias &&
        shape_equal(bias->shape, (struct shape){ 2, (uint64_t[]){ rows, 1 } }))
        doubt(view->findings, "%s has one column, and so suits only expert parallelism",
              bias->name);
    else
        expect_part(view, linear, ".scale_bias", (struct shape){ 2, dims }, DTYPE_BIT(DTYPE_F32));
    dims[1] = 1;
    expect_part(view, linear, ".weight_scale", (struct shape){ 2, dims }, FLOAT_DTYPES);
    expect_part(view, linear, ".weight_offset", (struct shape){ 2, dims }, FLOAT_DTYPES);
}

static void check_linear(const struct folder_view *view, const struct stored_linear *linear)
{
    const struct claim *claim = &linear->claim;
    uint64_t dims[] = { linear->weight->shape.dims[0], 1 };
    struct shape column = { 2, dims };

    if (!claim->is_listed)
        return; /* reported with the other unlisted tensors */
    if (claim->scheme ? linear->weight->dtype != DTYPE_I8 : linear->is_quantized) {
        problem(view->findings, "%s is stored as %s, but described as %s; correct the description",
                linear->name, dtype_name(linear->weight->dtype), ascend_type(claim->scheme));
        return;
    }
    if (claim->is_packed) {
        check_int4_parts(view, linear);
        return;
    }
    if (claim->is_static)
        check_static_parts(view, linear);
    if (!claim->scheme ||
        (claim->is_static && !shards_find(view->stored, linear->name, ".weight_scale")))
        return;
    /* W8A16 may have a scale for each group of columns. */
    const struct stored_tensor *scale = shards_find(view->stored, linear->name, ".weight_scale");
    if (is_weight_only(claim->scheme) && scale && scale->shape.rank == 2)
        dims[1] = scale->shape.dims[1];
    expect_part(view, linear, ".weight_scale", column, FLOAT_DTYPES);
    expect_part(view, linear, ".weight_offset", column, FLOAT_DTYPES);
}

/* An embedding model is described under its own names, and under those with vLLM's prefix. */
static bool is_stored(const struct folder_view *view, const char *name)
{
    return table_get(&view->stored->by_name, name) ||
           (starts_with(name, "model.") &&
            table_get(&view->stored->by_name, name + strlen("model.")));
}

static void check_folder(const struct folder_view *view)
{
    const struct dialect *dialect = view->dialect;
    const char *description = last_part(dialect->path, '/');

    for (size_t i = 0; i < view->stored->tensors.count; i++)
        if (!table_get(&dialect->types, view->stored->tensors.items[i].name))
            problem(view->findings, "%s does not list %s; add it, with its layer's type or FLOAT",
                    description, view->stored->tensors.items[i].name);
    for (size_t i = 0; i < dialect->described.count; i++) {
        const char *name = dialect->described.items[i];
        if (!is_stored(view, name) && ends_with(name, ".weight") &&
            !text_is(name, "lm_head.weight"))
            problem(view->findings, "%s lists %s, which no shard holds" REQUANTIZE, description,
                    name);
    }
    if (table_get(&view->stored->by_name, "embed_tokens.weight") &&
        !table_get(&dialect->types, "model.embed_tokens.weight"))
        problem(view->findings,
                "%s lists the tensors without \"model.\", under which vllm-ascend looks them up; "
                "add those names",
                description);
    json_object *stale = config_quantization(view->config);
    if (stale && (dialect->format == FORMAT_ASCEND || json_member(stale, "quant_method")))
        problem(view->findings,
                "config.json has a quantization_config, which vllm-ascend would read in place of "
                "%s; remove it",
                description);
    if (view->config && !is_half(config_dtype(view->config)))
        problem(view->findings, "config.json does not give float16 or bfloat16 as torch_dtype; set "
                                "the one that the model was quantized for");
}

const struct output_format ascend_format = {
    .name = "ascend",
    .plural = "the Ascend formats",
    .has_scheme = has_scheme,
    .cache_code = CODE_INT8,
    .add_linear = add_linear,
    .add_cache_scales = add_cache_scales,
    .describe = describe,
    .shard_stem = shard_stem,
    .numbers_lone_shard = true,
    .stores_tied_head = true,
    .has_f32_biases = true,
    .check_linear = check_linear,
    .check_folder = check_folder,
};

const struct output_format ascend_legacy_format = {
    .name = "ascend-legacy",
    .plural = "the Ascend formats",
    .has_scheme = has_scheme,
    .cache_code = CODE_INT8,
    .add_linear = add_linear,
    .add_cache_scales = add_cache_scales,
    .describe = describe,
    .shard_stem = shard_stem,
    .stores_tied_head = true,
    .check_linear = check_linear,
    .check_folder = check_folder,
};
