#include "formats/dialect.h"

#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "formats/ascend.h"
#include "formats/compressed_tensors.h"
#include "formats/config.h"
#include "formats/json.h"
#include "formats/quark.h"

int dialect_refuse(const struct dialect *dialect, const char *what, struct error *err)
{
    return unsupported_input(err, "%s: %s quantization%s%s is not supported; " DECODE_REMEDY,
                             dialect->path, dialect->name, what ? " with " : "", what ? what : "");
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
        return refuse(err, "%s: %s is %.100s, not two positive numbers; correct the config",
                      dialect->path, key, json_compact(value));
    return dialect_add_block(dialect, size[0], size[1], err);
}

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

static const struct kind {
    const char *quant_method;
    int (*read)(struct dialect *dialect, struct error *err); /* NULL: it is refused */
    const char *description; /* a glob, if the tool describes its output beside config.json */
} dialects[] = {
    { "fp8", .read = read_fp8 },
    { "fbgemm_fp8", .read = read_fp8 },
    { "mxfp8", .read = read_mxfp8 },
    { "modelopt", .read = read_modelopt, .description = "hf_quant_config.json" },
    { "quark", .read = quark_read },
    { "w8a8_int8", .read = read_row_int8 },
    { "blockwise_int8", .read = read_block_int8 },
    { "compressed-tensors", .read = compressed_tensors_read },
    { "ascend", .read = ascend_read, .description = ASCEND_DESCRIPTIONS },
    { "gptq", .description = "quantize_config.json" },
};

const char *dialect_described_by(const char *file_name)
{
    for (const struct kind *kind = dialects; kind < dialects + COUNT_OF(dialects); kind++)
        if (matches_any(file_name, LIST(kind->description)))
            return kind->quant_method;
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
    if (!dialect->name && json_members(rules))
        return refuse(err,
                      "%s: quantization_config names no quant_method (%.100s); remove it if the "
                      "weights are floats, or else " DECODE_REMEDY,
                      config_path, json_compact(rules));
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
    if (text_is(json_string(config, "expert_dtype"), "fp4") ||
        text_is(json_string(dialect->rules, "expert_dtype"), "fp4"))
        return dialect_refuse(dialect, "4-bit experts (expert_dtype fp4)", err);

    for (const struct kind *kind = dialects; kind < dialects + COUNT_OF(dialects); kind++)
        if (kind->read && strcasecmp(dialect->name, kind->quant_method) == 0)
            return kind->read(dialect, err);
    return dialect_refuse(dialect, NULL, err);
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
    return is_ascend_format(dialect->format) ? ascend_claim(dialect, module)
                                             : compressed_tensors_claim(dialect, module);
}
