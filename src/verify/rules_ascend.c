#include <string.h>

#include "formats/dialects/ascend.h"
#include "src/model/roles.h"
#include "src/target/mindie.h"
#include "src/verify/rules.h"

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

void check_ascend_linear(const struct folder_view *view, const struct stored_linear *linear)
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

void check_ascend_folder(const struct folder_view *view)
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

/* `stated` is the config's word for a part of the model whose layers have `schemes`. */
static void check_part(const struct folder_view *view, const char *part, const char *key,
                       const char *stated, unsigned in_use)
{
    if (in_use & (in_use - 1)) {
        problem(view->findings,
                "the %s layers have more than one scheme, which MindIE cannot mix; give them one "
                "(--scheme, --layer), --skip some, or use --engine vllm-ascend",
                part);
        return;
    }
    const char *wanted = in_use ? ascend_config_type(&schemes[__builtin_ctz(in_use) - 1]) : stated;
    if (stated && !matches_any(stated, LIST(wanted, "w8a8_mix", "w8a8_pdmix", "w8a8s")))
        problem(view->findings,
                "MindIE takes the %s layers to be %s, and they are %s; set \"%s\" in config.json",
                part, stated, wanted, key);
}

/* Whether MindIE feeds this DeepSeek weight to a kernel that it chooses for the whole model. */
static bool meets_int8_kernel(json_object *config, const char *weight)
{
    if (experts_prefix(weight))
        return text_is(json_string(config, "quantize"), "w8a8_dynamic");
    return matches_any(weight, LIST("*.q_[ab]_proj.*", "*.kv_a_proj_with_mqa.*")) &&
           text_is(json_string(config, "mla_quantize"), "w8a8") &&
           config_dtype(config) == DTYPE_F16 && json_integer(config, "hidden_size", 0) == 7168;
}

/* The prediction layer is taken to be float unless "mtp_quantize" is set. */
static void check_deepseek_linears(const struct folder_view *view)
{
    bool has_key = json_member(view->config, "mtp_quantize");
    const char *of_attention = json_string(view->config, "mla_quantize");
    bool joins_codes =
        mindie_joins_latent_projections(view->config) && !text_is(of_attention, "float");
    const char *unannounced = NULL, *left_float = NULL, *unjoinable = NULL;

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (!ends_with(tensor->name, ".weight"))
            continue;
        if (!has_key && is_mtp(tensor->name, view->config)) {
            unannounced = tensor->dtype == DTYPE_I8 ? tensor->name : unannounced;
        } else if (tensor->dtype != DTYPE_I8) {
            if (joins_codes && is_latent_projection(module_of(tensor->name).text))
                unjoinable = tensor->name;
            else if (meets_int8_kernel(view->config, tensor->name))
                left_float = tensor->name;
        }
    }
    if (unjoinable)
        problem(
            view->findings,
            "%s is float, and MindIE crashes as it joins q_a_proj and kv_a_proj_with_mqa unless "
            "they are INT8 in every layer; use no --skip for them, or --engine vllm-ascend",
            unjoinable);
    if (unannounced)
        problem(view->findings,
                "%s is INT8, but MindIE takes the prediction layer to be float; set "
                "\"mtp_quantize\" in config.json",
                unannounced);
    if (left_float)
        doubt(view->findings,
              "%s is float, which is unconfirmed in MindIE: it picks INT8 kernels for all such "
              "layers. Quantize it, or if it is in the prediction layer, --skip all of that",
              left_float);
}

static void check_mindie_schemes(const struct folder_view *view, const unsigned in_use[2])
{
    json_object *config = view->config;
    const char *key = mindie_attention_key(config), *stated = json_string(config, "quantize");

    if (!stated && config_is_family(config, LIST("qwen3_moe")))
        problem(view->findings,
                "config.json has no \"quantize\", the only place where MindIE finds "
                "this family's scheme; add it");
    else if (!stated)
        doubt(view->findings, "config.json has no \"quantize\", without which only a recent MindIE "
                              "finds the scheme; add it");
    if (!key) {
        check_part(view, "quantized", "quantize", stated, in_use[0] | in_use[1]);
        return;
    }
    bool is_assumed = text_is(stated, "w8a8_dynamic") && mindie_assumes_static_attention(config);
    const char *of_attention = json_string(config, key);
    if (text_is(key, "mla_quantize"))
        check_deepseek_linears(view);
    check_part(view, "MLP", "quantize", stated, in_use[0]);
    check_part(view, "attention", key,
               of_attention ? of_attention
               : is_assumed ? "w8a8"
                            : stated,
               in_use[1]);
}

static void check_mindie_names(const struct folder_view *view)
{
    struct name_list dropped = { 0 }, misnamed = { 0 };
    bool is_mixtral = config_is_family(view->config, LIST("mixtral"));

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const char *name = view->stored->tensors.items[i].name;
        /* A static layer has its bias inside quant_bias. */
        if (mindie_drops_bias(view->config, name) &&
            !shards_find(view->stored, module_of(name).text, ".quant_bias"))
            name_list_add(&dropped, name);
        if (mindie_name_for(name, &view->findings->arena) != name ||
            (is_mixtral && strstr(name, ".mlp.")))
            name_list_add(&misnamed, name);
    }
    if (dropped.count)
        problem(
            view->findings,
            "MindIE loads no bias in these layers of this family, and would give wrong results: "
            "%s; use --engine vllm-ascend, or make those layers static with --layer",
            dropped.text);
    if (misnamed.count)
        problem(
            view->findings,
            "MindIE needs the release's names, not those of transformers 5: %s; use a copy that "
            "was saved with save_original_format=True",
            misnamed.text);
}

void check_mindie_config(const struct folder_view *view, const unsigned in_use[2])
{

    const char *rope_key = mindie_unknown_rope_key(view->config);

    if (!json_string(view->config, "torch_dtype"))
        problem(view->findings,
                "config.json has no torch_dtype, the only spelling that MindIE reads; add it");
    if (mindie_lacks_version(view->config))
        findings_add(view->findings,
                     view->target->is_engine_implied ? FINDING_DOUBT : FINDING_PROBLEM,
                     "config.json has no transformers_version, and MindIE fails on Qwen "
                     "without one; add that of the model's release");
    if (rope_key)
        doubt(view->findings,
              "config.json has rope_scaling.%s, and for most families MindIE fails on a key that "
              "it does not know there; remove it if the model can do without",
              rope_key);
    struct short_text missing = mindie_missing_key(view->config);
    if (*missing.text)
        problem(view->findings,
                "config.json has no %s, which MindIE needs for this family; `requant convert` and "
                "`quantize` add it with --engine mindie",
                missing.text);
    check_mindie_names(view);
    if (view->dialect->format)
        check_mindie_schemes(view, in_use);
}
