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

static int read_modelopt(struct dialect *dialect, struct error *err)
{
    static const char *const plain[] = { "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8",
                                         NULL };

    if (!dialect->rules)
        dialect->rules = json_load(dialect->path, err);
    if (!dialect->rules)
        return -1;
    json_object *nested = json_member(dialect->rules, "quantization");
    const char *algorithm = json_string(nested ? nested : dialect->rules, "quant_algo");

    if (!algorithm || !matches_any(algorithm, plain))
        return dialect_refuse(dialect, algorithm ? algorithm : "no quant_algo", err);
    return text_is(algorithm, "FP8_PB_WO") ? dialect_add_block(dialect, 128, 128, err) : 0;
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
const struct dialect_kind gptq_dialect = { "gptq", .description = "quantize_config.json" };
