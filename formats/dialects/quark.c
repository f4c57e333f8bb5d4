/* AMD Quark's quantization_config. Only its FP8 is read. */
#include "formats/dialects/dialect.h"

/* The rules for some linears. Those for their inputs and outputs do not touch the weights. */
static int read_layer_rules(struct dialect *dialect, json_object *rules, struct error *err)
{
    json_object *weight = json_member(rules, "weight");
    const char *dtype = json_string(weight, "dtype"), *qscheme = json_string(weight, "qscheme");

    if (json_member(rules, "bias"))
        return dialect_refuse(dialect, "quantized biases", err);
    if (!weight)
        return 0;
    if (json_length(weight))
        return dialect_refuse(dialect, "weights in several stages", err);
    if (!text_is(dtype, "fp8_e4m3") && !text_is(dtype, "fp8_e5m2"))
        return dialect_refuse_setting(dialect, weight, "dtype", err);
    if (text_is(qscheme, "per_block"))
        return dialect_add_block_from(dialect, weight, "block_size", err);
    if (text_is(qscheme, "per_tensor"))
        return 0;
    if (!text_is(qscheme, "per_channel"))
        return dialect_refuse_setting(dialect, weight, "qscheme", err);
    /* The scales of a square matrix's columns would pass for those of its rows. */
    return json_integer(weight, "ch_axis", 0)
               ? dialect_refuse_setting(dialect, weight, "ch_axis", err)
               : 0;
}

/* A rotated weight may be right only for a loader that rotates its input. */
static bool is_rotation(json_object *algorithm)
{
    const char *name = json_string(algorithm, "name");
    return text_is(name, "rotation") || text_is(name, "quarot");
}

static bool has_rotation(json_object *algorithms)
{
    for (size_t i = 0; i < json_length(algorithms); i++)
        if (is_rotation(json_object_array_get_idx(algorithms, i)))
            return true;
    return is_rotation(algorithms);
}

static int read_rules(struct dialect *dialect, struct error *err)
{
    static const char *const overrides[] = { "layer_quant_config", "layer_type_quant_config" };
    json_object *global = json_member(dialect->rules, "global_quant_config");
    json_object *export = json_member(dialect->rules, "export");

    if (!global)
        return dialect_refuse(dialect, "no global_quant_config", err);
    if (text_is(json_string(export, "weight_format"), "fake_quantized"))
        return dialect_refuse_setting(dialect, export, "weight_format", err);
    if (has_rotation(json_member(dialect->rules, "algo_config")))
        return dialect_refuse(dialect, "rotation", err);
    for (size_t i = 0; i < COUNT_OF(overrides); i++)
        for (struct lh_entry *at = json_members(json_member(dialect->rules, overrides[i])); at;
             at = at->next)
            if (read_layer_rules(dialect, lh_entry_v(at), err))
                return -1;
    return read_layer_rules(dialect, global, err);
}

const struct dialect_kind quark_dialect = { "quark", .read = read_rules };
