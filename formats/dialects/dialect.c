#include "formats/dialects/dialect.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "formats/config.h"

static const struct dialect_kind *const dialects[] = {
    &fp8_dialect,      &fbgemm_dialect,   &mxfp8_dialect,
    &modelopt_dialect, &row_int8_dialect, &block_int8_dialect,
    &gptq_dialect,     &quark_dialect,    &compressed_tensors_dialect,
    &ascend_dialect,   &awq_dialect,      &mxfp4_dialect,
};

int dialect_refuse(const struct dialect *dialect, const char *what, struct error *err)
{
    return unsupported_input(err, "%s: %s quantization%s%s is not supported; " DECODE_REMEDY,
                             dialect->path, dialect->name, what ? " with " : "", what ? what : "");
}

int dialect_refuse_setting(struct dialect *dialect, json_object *settings, const char *key,
                           struct error *err)
{
    const char *value = json_compact(json_member(settings, key));
    return dialect_refuse(dialect, arena_printf(&dialect->arena, "%s %.100s", key, value), err);
}

int dialect_add_block(struct dialect *dialect, uint64_t rows, uint64_t cols, struct error *err)
{
    for (size_t i = 0; i < dialect->block_count; i++)
        if (dialect->blocks[i].rows == rows && dialect->blocks[i].cols == cols)
            return 0;
    if (dialect->block_count == MAX_BLOCK_SHAPES)
        return dialect_refuse(dialect, "so many block sizes", err);
    dialect->blocks[dialect->block_count++] = (struct scale_block){ rows, cols };
    return 0;
}

int dialect_add_block_from(struct dialect *dialect, json_object *rules, const char *key,
                           struct error *err)
{
    json_object *value = json_member(rules, key);
    uint64_t size[2];

    if (json_counts(value, size, 2) != 2 || !size[0] || !size[1])
        return refuse(err, "%s: %s is %.100s, not two positive integers; correct the config",
                      dialect->path, key, json_compact(value));
    return dialect_add_block(dialect, size[0], size[1], err);
}

const char *dialect_described_by(const char *file_name)
{
    for (size_t i = 0; i < COUNT_OF(dialects); i++)
        if (matches_any(file_name, LIST(dialects[i]->description)))
            return dialects[i]->quant_method;
    return NULL;
}

static int find_description(struct dialect *dialect, const char *folder, struct error *err)
{
    const char **names = list_folder(folder, &dialect->arena, err);

    for (const char **name = names; name && *name && !dialect->name; name++) {
        dialect->name = dialect_described_by(*name);
        if (dialect->name)
            dialect->path = arena_printf(&dialect->arena, "%s/%s", folder, *name);
    }
    return names ? 0 : -1;
}

/* For a dialect that only a file beside the config names. Several tools use each such name. */
static int load_description(struct dialect *dialect, struct error *err)
{
    json_object *rules = dialect->rules = json_load(dialect->path, err);
    const char *method = json_string(rules, "quant_method");

    if (method)
        dialect->name = method;
    else if (text_is(dialect->name, "awq") && !json_member(rules, "w_bit") &&
             !json_member(rules, "bits"))
        dialect->name = NULL;
    return rules ? 0 : -1;
}

static int find_dialect(struct dialect *dialect, const char *folder, json_object *config,
                        struct error *err)
{
    json_object *rules = config_quantization(config);
    const char *method = json_string(rules, "quant_method");
    const char *config_path =
        folder ? arena_printf(&dialect->arena, "%s/" CONFIG_NAME, folder) : CONFIG_NAME;

    if (folder && find_description(dialect, folder, err))
        return -1;
    if (!method && json_member(rules, "quant_algo"))
        method = "modelopt";
    /* Scripts around msModelSlim copy the source's config as it is. */
    if (method && !text_is(dialect->name, "ascend")) {
        dialect->name = method;
        dialect->path = config_path;
        dialect->rules = json_object_get(rules);
    }
    if (dialect->name && !dialect->rules && !text_is(dialect->name, "ascend") &&
        load_description(dialect, err))
        return -1;
    if (!dialect->name && json_members(rules))
        return refuse(err,
                      "%s: quantization_config names no quant_method (%.100s); remove it if the "
                      "weights are floats, or else " DECODE_REMEDY,
                      config_path, json_compact(rules));
    return 0;
}

/* By a key such as attention_bias. */
static bool states_biases(json_object *config)
{
    for (struct lh_entry *at = json_members(config); at; at = at->next)
        if (strstr(lh_entry_k(at), "bias") && json_flag(config, lh_entry_k(at), false))
            return true;
    return false;
}

/* DeepSeek V4 has the key beside its quantization_config, and V4.1 inside it. Servers take the
 * experts for FP4 if it is in neither place. */
static int read_expert_dtype(struct dialect *dialect, json_object *config, struct error *err)
{
    json_object *settings = json_member(config, "expert_dtype") ? config : dialect->rules;
    const char *dtype = json_string(settings, "expert_dtype");

    dialect->has_packed_codes =
        dtype ? text_is(dtype, "fp4") : config_is_family(config, LIST("deepseek_v4*"));
    if (dtype && !matches_any(dtype, LIST("fp4", "fp8", "bf16")))
        return dialect_refuse_setting(dialect, settings, "expert_dtype", err);
    return 0;
}

int dialect_read(struct dialect *dialect, const char *folder, json_object *config,
                 struct error *err)
{
    if (find_dialect(dialect, folder, config, err))
        return -1;
    if (!dialect->name)
        return 0;
    dialect->scheme = scheme_with(CODE_E4M3, CODE_E4M3, false);
    dialect->may_have_zero_biases = states_biases(config_of_text_model(config));
    for (size_t i = 0; i < COUNT_OF(dialects); i++)
        if (strcasecmp(dialect->name, dialects[i]->quant_method) == 0)
            dialect->kind = dialects[i];
    if (!dialect->kind)
        return dialect_refuse(dialect, NULL, err);
    if (dialect->kind == &fp8_dialect && read_expert_dtype(dialect, config, err))
        return -1;
    return dialect->kind->read(dialect, err);
}

void dialect_close(struct dialect *dialect)
{
    for (size_t i = 0; i < dialect->selectors.count; i++)
        pattern_free(dialect->selectors.items[i].pattern);
    free(dialect->selectors.items);
    free(dialect->described.items);
    table_free(&dialect->named);
    table_free(&dialect->types);
    json_object_put(dialect->rules);
    arena_free(&dialect->arena);
}

struct claim dialect_claim(const struct dialect *dialect, const char *module)
{
    return dialect->kind->claim(dialect, module);
}

const struct cache_names cache_names[CODE_COUNT][CACHE_HALVES] = {
    [CODE_INT8] = { { "k_proj.kv_cache_scale", "k_proj.kv_cache_offset" },
                    { "v_proj.kv_cache_scale", "v_proj.kv_cache_offset" } },
    [CODE_E4M3] = { { "k_scale", "k_zero_point" }, { "v_scale", "v_zero_point" } },
};

enum code dialect_cache_code(const struct dialect *dialect)
{
    json_object *scheme = json_member(dialect->rules, "kv_cache_scheme");

    if (is_ascend_format(dialect->format))
        return text_is(json_string(dialect->rules, "kv_cache_type"), "C8") ? CODE_INT8 : CODE_FLOAT;
    bool is_fp8 = text_is(json_string(scheme, "type"), "float") &&
                  json_integer(scheme, "num_bits", 8) == 8 && !json_flag(scheme, "dynamic", false);
    return dialect->format && is_fp8 ? CODE_E4M3 : CODE_FLOAT;
}

bool dialect_quantizes_cache(const struct dialect *dialect)
{
    json_object *rules = dialect->rules;

    return json_member(rules, "kv_cache_scheme") || json_member(rules, "kv_cache_type") ||
           json_member(rules, "fa_quant_type");
}
