#include "formats/dialects/ascend.h"

#include <string.h>

#include "formats/dialects/packed.h"

static const struct type {
    const char *name, *in_config;
    const char *scheme;
} types[] = {
    { "FLOAT", "float", "float" },
    { "W8A8_DYNAMIC", "w8a8_dynamic", "w8a8" },
    { "W8A8", "w8a8", "w8a8-static" },
    { "W8A16", "w8a16", "w8a16" },
    { "W8A8S", "w8a8s", "w8a8s" },
    { "W4A8_DYNAMIC", "w4a8_dynamic", "w4a8" },
    { "W4A16", "w4a16", "w4a16" },
    /* Read only. It has the tensors of both, and is dynamic but for decode-only servers. */
    { "W8A8_MIX", "w8a8_mix", "w8a8" },
};

static const struct packing int4_in_bytes = { "INT4", 8, ORDER_ROWS, .reading = READ_SIGNED };
static const struct packing int4_row_pairs = { "INT4", 4, ORDER_ROW_PAIRS, .reading = READ_SIGNED };
static const struct packing int4_column_pairs = { "INT4", 4, ORDER_ROWS, .reading = READ_SIGNED };

/* Types of tensors that quantize the KV cache, which are dropped with it. */
static const char *const cache_types[] = { "C8", "FAQuant", "FAKQuant", NULL };

static const struct type *type_of(const struct scheme *scheme)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (text_is(types[i].scheme, scheme_name(scheme)))
            return &types[i];
    return types;
}

const char *ascend_type(const struct scheme *scheme)
{
    return type_of(scheme)->name;
}

const char *ascend_config_type(const struct scheme *scheme)
{
    return type_of(scheme)->in_config;
}

static int read_type(struct dialect *dialect, const char *tensor, const char *name,
                     struct error *err)
{
    const struct type *type = name && matches_any(name, cache_types) ? types : NULL;

    for (size_t i = 0; i < COUNT_OF(types) && !type; i++)
        type = text_is(name, types[i].name) ? &types[i] : NULL;
    if (!type)
        return dialect_refuse(
            dialect, arena_printf(&dialect->arena, "type %s (%s)", name ? name : "null", tensor),
            err);
    dialect->has_packed_codes |= has_codes(scheme_named(type->scheme), CODE_INT4);
    const char *kept = arena_copy(&dialect->arena, tensor, strlen(tensor));
    if (!table_add(&dialect->types, kept, type))
        array_push(&dialect->described, kept);
    return 0;
}

/* They are kept as a tree. */
#define MAX_SETTING_BYTES MIB

struct reading {
    struct dialect *dialect;
    size_t setting_bytes;
};

/* Keys without a dot are settings, not tensors. */
static int read_entry(struct json_cursor *cursor, const char *key, void *context)
{
    struct reading *reading = context;
    struct dialect *dialect = reading->dialect;
    json_object *value;
    size_t start = cursor->at;

    if (dialect->described.count == MAX_TENSORS)
        return refuse(cursor->err, "%s: over the limit of %d tensors", cursor->path, MAX_TENSORS);
    if (json_take(cursor, JSON_MAX_TREE_BYTES, &value))
        return -1;
    if (strchr(key, '.') || text_is(json_text(value), "FLOAT")) {
        int status = read_type(dialect, key, json_text(value), cursor->err);
        json_object_put(value);
        return status;
    }
    json_object_object_add(dialect->rules, key, value);
    reading->setting_bytes += strlen(key) + cursor->at - start;
    if (reading->setting_bytes > MAX_SETTING_BYTES)
        return refuse(cursor->err, "%s: its settings are over the limit of %s", cursor->path,
                      size_text(MAX_SETTING_BYTES).text);
    return 0;
}

static int read_entries(struct json_cursor *cursor, void *context)
{
    struct dialect *dialect = context;

    dialect->format = text_is(last_part(dialect->path, '/'), ASCEND_DESCRIPTION)
                          ? FORMAT_ASCEND
                          : FORMAT_ASCEND_LEGACY;
    json_object_put(dialect->rules);
    dialect->rules = must(json_object_new_object());
    return json_walk_object(cursor, read_entry, &(struct reading){ dialect, 0 });
}

static int read_description(struct dialect *dialect, struct error *err)
{
    return json_visit_file(dialect->path, read_entries, dialect, err);
}

int ascend_parse(struct dialect *dialect, const char *text, struct error *err)
{
    dialect->kind = &ascend_dialect;
    return json_visit_text(dialect->path, text, strlen(text), read_entries, dialect, err);
}

/* Of 4-bit layers, we write those that are packed: W4A8 without groups, and W4A16 in them. */
static const struct scheme *int4_scheme(const struct dialect *dialect, const struct scheme *named)
{
    int64_t group = json_integer(dialect->rules, "group_size", -1);

    if (!text_is(json_string(dialect->rules, "version"), "1.0.0"))
        return NULL;
    if (has_groups(named))
        return scheme_in_groups((uint64_t)group);
    return group ? NULL : named;
}

static struct claim claim_of(const struct dialect *dialect, const char *module)
{
    char name[2 * MAX_NAME_BYTES];

    snprintf(name, sizeof name, "%s.weight", module);
    const struct type *type = table_get(&dialect->types, name);
    if (!type)
        return (struct claim){ 0 };
    const struct scheme *named = scheme_named(type->scheme);
    struct claim claim = { .is_listed = true,
                           .scheme = named,
                           .inputs = { named ? named->inputs.code : CODE_FLOAT,
                                       { 1, 0 },
                                       .has_zero = is_static(named) },
                           .is_static = is_static(named),
                           .is_per_channel = true,
                           .is_packed = has_codes(named, CODE_INT4) };

    if (claim.is_packed)
        claim.scheme = int4_scheme(dialect, named);
    claim.is_read_only = claim.is_packed && !claim.scheme;
    if (claim.is_read_only)
        claim.scheme = scheme_with(CODE_INT8, claim.inputs.code, false);
    return claim;
}

/* Whole names. msModelSlim may add a bias to a norm, and cancel it inside quant_bias. */
static const char *const shifted_norm_parts[] = { "model.layers.*layernorm.bias",
                                                  "*norm.module.weight", NULL };

/* A static linear may lack weight_scale; deq_scale is that times input_scale. Its quant_bias
 * follows from the codes and the bias. */
static void take_static_parts(struct pairing *pairing, struct tensor *tensor, const char *stem)
{
    const struct stored_tensor *deq_scale = take_part(pairing, stem, ".deq_scale");
    const struct stored_tensor *input_scale = shards_find(pairing->shards, stem, ".input_scale");

    take_part(pairing, stem, ".quant_bias");
    if (!tensor->scale && deq_scale && input_scale) {
        tensor->scale = deq_scale;
        tensor->scale_divisor = input_scale;
    }
}

/* A description may have been left beside the weights of compressed-tensors. */
static int pair_packed(struct pairing *pairing, struct tensor *tensor)
{
    if (compressed_tensors_dialect.pair(pairing, tensor))
        return -1;
    take_static_parts(pairing, tensor, stem_of(tensor).text);
    const struct stored_tensor *offset = shards_find(pairing->shards, tensor->name, "_offset");
    return offset ? unsupported_tensor(pairing, offset, UNKNOWN_ZERO_POINT) : 0;
}

/* Without one of these the codes could still be decoded, but wrongly. */
static int check_int4_parts(struct pairing *pairing, const struct tensor *tensor,
                            const char *module, struct claim claim)
{
    const struct dialect *dialect = pairing->dialect;
    bool has_two_levels =
        !is_weight_only(claim.scheme) && json_integer(dialect->rules, "group_size", 0) > 0;
    char name[2 * MAX_NAME_BYTES];

    if (has_two_levels && !need_part(pairing, tensor, module, ".weight_scale_second"))
        return -1;
    for (const char *const *part = LIST(".weight_offset", ".weight_scale_second"); *part; part++) {
        snprintf(name, sizeof name, "%s%s", module, *part);
        if (table_get(&dialect->types, name) && !need_part(pairing, tensor, module, *part))
            return -1;
    }
    return 0;
}

/* W4A8 in groups has a scale for each row and a second one for each group. Servers multiply the
 * two, and have no use for the rows' offsets. */
static int take_int4_scales(struct pairing *pairing, struct tensor *tensor, const char *module)
{
    const struct stored_tensor *second = take_part(pairing, module, ".weight_scale_second");

    take_part(pairing, module, ".scale_bias"); /* follows from the codes and the scales */
    tensor->scale = need_part(pairing, tensor, module, ".weight_scale");
    tensor->zero_point = take_part(pairing, module, ".weight_offset");
    if (!tensor->scale || !second)
        return tensor->scale ? 0 : -1;

    int is_symmetric = tensor->zero_point ? is_all_zeros(tensor->zero_point, pairing->err) : true;
    if (is_symmetric <= 0)
        return is_symmetric
                   ? -1
                   : unsupported_tensor(pairing, tensor->zero_point,
                                        "is not zero, though there are two levels of scales");
    tensor->scale_factor = tensor->scale;
    tensor->scale = second;
    tensor->zero_point = take_part(pairing, module, ".weight_offset_second");
    return 0;
}

/* Before version 1.0.0 a byte has one code. Since then it has two rows, or with W4A16's scale for
 * each row, two columns. */
static const struct packing *int4_packing(const struct dialect *dialect,
                                          const struct tensor *tensor, struct claim claim)
{
    const char *version = json_string(dialect->rules, "version");
    const uint64_t *scales = tensor->scale->shape.dims;

    if (scales[0] == 2 * tensor->rows)
        return &int4_row_pairs;
    if (version && !text_is(version, "0.0.0") && is_weight_only(claim.scheme) && scales[1] == 1)
        return &int4_column_pairs;
    return &int4_in_bytes;
}

/* msModelSlim's groups are all whole, and its older descriptions do not give their size. */
static int fit_int4_groups(struct pairing *pairing, struct tensor *tensor)
{
    int64_t stated = json_integer(pairing->dialect->rules, "group_size", 0);
    uint64_t groups = tensor->scale->shape.dims[1];

    if (groups > 1 && stated > 0)
        set_groups(tensor, stated);
    else
        set_groups(tensor,
                   groups && tensor->cols % groups == 0 ? tensor->cols / groups : tensor->cols);
    const struct stored_tensor *parts[] = { tensor->scale, tensor->zero_point,
                                            tensor->scale_factor };

    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        uint64_t dims[] = { tensor->rows,
                            parts[i] == tensor->scale_factor ? 1 : tensor->grid.cols };
        if (!parts[i])
            continue;
        if (!is_plain_float(parts[i]->dtype) &&
            !(parts[i] == tensor->zero_point && parts[i]->dtype == DTYPE_I8))
            return unsupported_tensor(pairing, parts[i],
                                      "is a scale or an offset of an unknown dtype");
        if (check_part_shape(pairing, tensor, parts[i], (struct shape){ 2, dims }))
            return -1;
    }
    return 0;
}

static int pair_int4(struct pairing *pairing, struct tensor *tensor, const char *module,
                     struct claim claim)
{
    if (tensor->data->dtype != DTYPE_I8 || tensor->shape.rank != 2)
        return unsupported_tensor(pairing, tensor->data,
                                  "is described as 4-bit, but is no I8 matrix");
    if (check_int4_parts(pairing, tensor, module, claim) ||
        take_int4_scales(pairing, tensor, module))
        return -1;
    if (tensor->scale->shape.rank != 2)
        return unsupported_tensor(pairing, tensor->scale,
                                  "is a scale of 4-bit codes, but is no matrix");
    const struct packing *packing = int4_packing(pairing->dialect, tensor, claim);

    if (make_packed(pairing, tensor, packing, module,
                    tensor->rows * (packing == &int4_row_pairs ? 2 : 1),
                    tensor->cols * (packing == &int4_column_pairs ? 2 : 1)))
        return -1;
    tensor->code = tensor->scale_factor ? CODE_FLOAT : CODE_INT4;
    return fit_int4_groups(pairing, tensor);
}

static int pair(struct pairing *pairing, struct tensor *tensor)
{
    if (matches_any(tensor->name, shifted_norm_parts))
        return unsupported_tensor(
            pairing, tensor->data,
            "comes of asymmetric smoothing, whose shift no other format can hold");
    if (ends_with(tensor->name, ".weight_packed"))
        return pair_packed(pairing, tensor);
    int is_coded = holds_byte_codes(pairing, tensor->data);

    if (is_coded <= 0)
        return is_coded;
    struct stem module = stem_of(tensor);
    struct claim claim = claim_of(pairing->dialect, module.text);

    if (claim.is_packed)
        return pair_int4(pairing, tensor, module.text, claim);
    if (take_scale(pairing, tensor))
        return -1;
    take_static_parts(pairing, tensor, module.text);
    tensor->zero_point = take_part(pairing, module.text, ".weight_offset");
    return finish_byte_codes(pairing, tensor, true);
}

const struct dialect_kind ascend_dialect = { "ascend", read_description, pair, claim_of,
                                             ASCEND_DESCRIPTIONS };

bool ascend_is_rotated(const struct dialect *dialect)
{
    return json_flag(dialect->rules, "is_rot_used", false) ||
           json_member(json_member(dialect->rules, "optional"), "quarot");
}

/* Settings that tell of the source's own codes, or of scales that are dropped. */
static bool is_stale_setting(const char *key)
{
    return matches_any(
        key, LIST("model_quant_type", "version", "group_size", "kv_cache_type", "*_quant_type"));
}

void description_begin(struct text_stream *stream, struct description description)
{
    json_object *settings = must(json_object_new_object());
    FILE *out = text_stream_open(stream);

    if (!description.is_legacy) {
        json_set_string(settings, "version", "1.0.0");
        json_set_integer(settings, "group_size", (int64_t)description.group_size);
        json_set_object(settings, "metadata");
        json_set_object(settings, "optional");
    }
    if (description.has_int8_cache) {
        json_set_string(settings, "kv_cache_type", ASCEND_CACHE_TYPE);
        json_set_string(settings, "kv_quant_type", ASCEND_CACHE_TYPE);
    }
    for (struct lh_entry *at = json_members(description.carried); at; at = at->next)
        if (lh_entry_v(at) && !is_stale_setting(lh_entry_k(at)))
            json_object_object_add(settings, lh_entry_k(at), json_object_get(lh_entry_v(at)));
    fprintf(out, "{\n  \"model_quant_type\": \"%s\"", ascend_type(description.scheme));
    for (struct lh_entry *at = json_members(settings); at; at = at->next) {
        fputs(",\n  ", out);
        json_write_string(out, lh_entry_k(at));
        fprintf(out, ": %s", json_compact(lh_entry_v(at)));
    }
    json_object_put(settings);
}

void description_add(struct text_stream *stream, const char *tensor, const char *type)
{
    fputs(",\n  ", stream->file);
    json_write_string(stream->file, tensor);
    fprintf(stream->file, ": \"%s\"", type);
}

const char *description_finish(struct text_stream *stream, struct arena *arena)
{
    fputs("\n}\n", stream->file);
    return text_stream_close(stream, arena);
}
