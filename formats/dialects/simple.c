/* The dialects whose config gives little more than the size of a block. */
#include "formats/dialects/dialect.h"

static int read_fp8(struct dialect *dialect, struct error *err)
{
    if (!json_member(dialect->rules, "weight_block_size"))
        return 0;
    return dialect_add_block_from(dialect, dialect->rules, "weight_block_size", err);
}

static int read_mxfp8(struct dialect *dialect, struct error *err)
{
    return dialect_add_block(dialect, 1, 32, err);
}

/* Of the whole model, or of one linear. */
static int read_algorithm(struct dialect *dialect, json_object *rules, struct error *err)
{
    static const char *const fp8[] = { "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8",
                                       NULL };
    const char *algorithm = json_string(rules, "quant_algo");

    if (text_is(algorithm, "NVFP4"))
        dialect->narrow_inputs = "NVFP4";
    if (text_is(algorithm, "NVFP4") || text_is(algorithm, "W4A16_NVFP4")) {
        dialect->has_packed_codes = true;
        return 0;
    }
    if (!algorithm || !matches_any(algorithm, fp8))
        return dialect_refuse(dialect, algorithm ? algorithm : "no quant_algo", err);
    dialect->scheme = scheme_with(CODE_E4M3, CODE_E4M3, false);
    return text_is(algorithm, "FP8_PB_WO") ? dialect_add_block(dialect, 128, 128, err) : 0;
}

static int read_modelopt(struct dialect *dialect, struct error *err)
{
    json_object *nested = json_member(dialect->rules, "quantization");
    json_object *rules = nested ? nested : dialect->rules;
    struct lh_entry *layers = json_members(json_member(rules, "quantized_layers"));

    dialect->scheme = NULL;
    if (!text_is(json_string(rules, "quant_algo"), "MIXED_PRECISION"))
        return read_algorithm(dialect, rules, err);
    if (!layers)
        return dialect_refuse(dialect, "MIXED_PRECISION but no quantized_layers", err);
    for (; layers; layers = layers->next)
        if (read_algorithm(dialect, lh_entry_v(layers), err))
            return -1;
    return 0;
}

/* SGLang takes compressed-tensors' groups under this name too. */
static int read_row_int8(struct dialect *dialect, struct error *err)
{
    dialect->scheme = scheme_with(CODE_INT8, CODE_INT8, false);
    for (struct lh_entry *at = json_members(json_member(dialect->rules, "config_groups")); at;
         at = at->next)
        if (json_integer(json_member(lh_entry_v(at), "weights"), "num_bits", 8) != 8)
            return dialect_refuse(dialect, "weights that are not 8-bit", err);
    return 0;
}

static int read_block_int8(struct dialect *dialect, struct error *err)
{
    dialect->scheme = scheme_with(CODE_INT8, CODE_INT8, false);
    return dialect_add_block_from(dialect, dialect->rules, "weight_block_size", err);
}

const struct dialect_kind fp8_dialect = { "fp8", .read = read_fp8 };
const struct dialect_kind fbgemm_dialect = { "fbgemm_fp8", .read = read_fp8 };
const struct dialect_kind mxfp8_dialect = { "mxfp8", .read = read_mxfp8 };
const struct dialect_kind modelopt_dialect = { "modelopt", .read = read_modelopt,
                                               .description = "hf_quant_config.json" };
const struct dialect_kind row_int8_dialect = { "w8a8_int8", .read = read_row_int8 };
const struct dialect_kind block_int8_dialect = { "blockwise_int8", .read = read_block_int8 };
