/* msModelSlim's two layouts, for MindIE and vllm-ascend. docs/formats.md has the formulas. */
#include <string.h>

#include "formats/dialects/ascend.h"
#include "src/plan/format.h"
#include "src/plan/repack.h"
#include "src/target/mindie.h"

static bool is_legacy(const struct plan *plan)
{
    return plan->options->format == FORMAT_ASCEND_LEGACY;
}

static void add_static_parts(struct plan *plan, const struct linear *linear, enum dtype float_dtype)
{
    struct arena *arena = &plan->arena;
    const struct affine *grid = &plan_linear(plan, linear->name)->input_grid;
    const char *bias = arena_printf(arena, "%s.bias", linear->name);
    struct shape per_row = SHAPE(arena, linear->rows);

    format_add_number(plan, linear, "input_scale", float_dtype, grid->scale);
    format_add_number(plan, linear, "input_offset", float_dtype, grid->zero_point);
    format_add_companion(plan, linear, "deq_scale", RECIPE_OUTPUT_SCALES,
                         plan->dtype == DTYPE_F16 ? DTYPE_I64 : DTYPE_F32, per_row)
        ->input_grid = grid;

    struct piece *piece =
        format_add_companion(plan, linear, "quant_bias", RECIPE_INTEGER_BIAS, DTYPE_I32, per_row);
    piece->input_grid = grid;
    piece->tensor = table_get(&plan->source->by_name, bias);
    piece->first_row = 0;
    piece->fold = table_get(&plan->vector_folds, bias);
}

/* msModelSlim's newer writer leaves weight_scale and weight_offset out of static layers. The
 * loaders declare them, so we do not. */
static void add_linear(struct plan *plan, const struct linear *linear, const struct scheme *scheme)
{
    enum dtype float_dtype = is_legacy(plan) ? plan->dtype : DTYPE_F32;

    format_add_codes(plan, linear, "weight", DTYPE_I8)->sums_codes = is_static(scheme);
    struct shape scales = format_add_scales(plan, linear, "weight_scale", float_dtype);
    format_add_companion(plan, linear, "weight_offset", RECIPE_ZEROS, float_dtype, scales);
    if (is_static(scheme))
        add_static_parts(plan, linear, float_dtype);
}

/* The scheme of the attention layers, or of the others; NULL if none is quantized. Where
 * they differ among themselves, dynamic stands for them. */
static const struct scheme *scheme_of_part(const struct plan *plan, bool of_attention)
{
    const struct scheme *found = NULL;

    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct scheme *scheme = plan->linears[i].scheme;
        if (scheme && is_attention(plan->linears[i].linear->name) == of_attention)
            found = found ? MIN(found, scheme) : scheme;
    }
    return found;
}

static const struct scheme *main_scheme(const struct plan *plan)
{
    const struct scheme *rest = scheme_of_part(plan, false);
    return rest ? rest : scheme_of_part(plan, true);
}

static const char *shard_stem(struct plan *plan)
{
    return is_legacy(plan) ? arena_printf(&plan->arena, "quant_model_weight_%s",
                                          ascend_config_type(main_scheme(plan)))
                           : "quant_model_weights";
}

static const struct scheme *scheme_of_tensor(const struct plan *plan, const char *name)
{
    const struct planned_linear *planned = plan_linear(plan, module_of(name).text);
    return planned && !ends_with(name, ".bias") ? planned->scheme : NULL;
}

static void add_description(struct plan *plan, const struct scheme *scheme)
{
    /* An embedding model's names lack "model.". vLLM adds that to the weights' names, and then
     * looks those up here. */
    bool lacks_prefix = table_get(&plan->source->by_name, "embed_tokens.weight");
    struct text_stream stream;

    description_begin(&stream, scheme, is_legacy(plan),
                      carries_settings(plan) ? plan->source->dialect.rules : NULL);
    for (size_t i = 0; i < plan->shard_count; i++) {
        const struct planned_file *shard = &plan->files.items[i];
        for (size_t k = 1; k < shard->piece_count; k++) {
            const char *name = shard->pieces[k].name;
            description_add(&stream, name, scheme_of_tensor(plan, name));
            if (lacks_prefix && matches_any(name, LIST("embed_tokens.*", "layers.*", "norm.*")))
                description_add(&stream, arena_printf(&plan->arena, "model.%s", name),
                                scheme_of_tensor(plan, name));
        }
    }
    layout_add_text(plan,
                    is_legacy(plan) ? arena_printf(&plan->arena, "quant_model_description_%s.json",
                                                   ascend_config_type(scheme))
                                    : ASCEND_DESCRIPTION,
                    description_finish(&stream, &plan->arena));
}

/* MindIE knows only those that are numbered like other layers. */
static bool has_quantized_mtp(const struct plan *plan, json_object *config)
{
    for (size_t i = 0; i < plan->linear_count; i++) {
        const char *name = plan->linears[i].linear->name;
        if (plan->linears[i].scheme && starts_with(name, "model.layers.") && is_mtp(name, config))
            return true;
    }
    return false;
}

static void describe(struct plan *plan, json_object *config)
{
    const struct scheme *scheme = main_scheme(plan), *attention = scheme_of_part(plan, true);
    const char *attention_key = mindie_attention_key(config);

    add_description(plan, scheme);
    mindie_adapt_config(config, plan->dtype);
    json_set_string(config, "quantize", ascend_config_type(scheme));
    if (attention_key && attention)
        json_set_string(config, attention_key, ascend_config_type(attention));
    if (has_quantized_mtp(plan, config))
        json_set_string(config, "mtp_quantize", ascend_config_type(scheme));
    if (is_legacy(plan) && config_is_family(config, LIST("deepseek_v[23]")))
        json_set_string(config, "model_type", LEGACY_DEEPSEEK);
}

const struct output_format ascend_format = {
    .name = "ascend",
    .add_linear = add_linear,
    .describe = describe,
    .shard_stem = shard_stem,
    .numbers_lone_shard = true,
    .stores_tied_head = true,
    .has_f32_biases = true,
};

const struct output_format ascend_legacy_format = {
    .name = "ascend-legacy",
    .add_linear = add_linear,
    .describe = describe,
    .shard_stem = shard_stem,
    .stores_tied_head = true,
};
