#include "formats/dialects/ascend.h"

#include <string.h>

#include "formats/dialects/pairing.h"

static const struct type {
    const char *name, *in_config;
    enum code weights, inputs;
    bool is_static;
} types[] = {
    { "FLOAT", "float", CODE_FLOAT, CODE_FLOAT, false },
    { "W8A8_DYNAMIC", "w8a8_dynamic", CODE_INT8, CODE_INT8, false },
    { "W8A8", "w8a8", CODE_INT8, CODE_INT8, true },
    { "W8A16", "w8a16", CODE_INT8, CODE_FLOAT, false },
    /* Read only. MIX has the tensors of both, and is dynamic but for decode-only servers. */
    { "W8A8_MIX", "w8a8_mix", CODE_INT8, CODE_INT8, false },
    { "W8A8S", "w8a8s", CODE_INT8, CODE_INT8, true },
};

static const struct scheme *scheme_of(const struct type *type)
{
    return scheme_with(type->weights, type->inputs, type->is_static);
}

/* Types of tensors that quantize the KV cache, which are dropped with it. */
static const char *const cache_types[] = { "C8", "FAQuant", "FAKQuant", NULL };

static const struct type *type_of(const struct scheme *scheme)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (scheme_of(&types[i]) == scheme)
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

static struct claim claim_of(const struct dialect *dialect, const char *module)
{
    char name[2 * MAX_NAME_BYTES];

    snprintf(name, sizeof name, "%s.weight", module);
    const struct type *type = table_get(&dialect->types, name);
    if (!type)
        return (struct claim){ 0 };
    return (struct claim){ .is_listed = true,
                           .scheme = scheme_of(type),
                           .inputs = { type->inputs, { 1, 0 }, .has_zero = type->is_static },
                           .is_static = type->is_static,
                           .is_per_channel = true };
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

static int pair(struct pairing *pairing, struct tensor *tensor)
{
    if (matches_any(tensor->name, shifted_norm_parts))
        return unsupported_tensor(
            pairing, tensor->data,
            "comes of asymmetric smoothing, whose shift no other format can hold");
    if (text_is(last_part(tensor->name, '.'), "deq_scale"))
        return 0;
    if (ends_with(tensor->name, ".weight_packed"))
        return pair_packed(pairing, tensor);
    int is_coded = holds_byte_codes(pairing, tensor->data);

    if (is_coded <= 0)
        return is_coded;
    if (take_scale(pairing, tensor))
        return -1;
    take_static_parts(pairing, tensor, stem_of(tensor).text);
    tensor->zero_point = take_part(pairing, stem_of(tensor).text, ".weight_offset");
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

void description_begin(struct text_stream *stream, const struct scheme *scheme, bool is_legacy,
                       json_object *carried)
{
    json_object *settings = must(json_object_new_object());
    FILE *out = text_stream_open(stream);

    if (!is_legacy) {
        json_set_string(settings, "version", "1.0.0");
        json_set_integer(settings, "group_size", 0);
        json_set_object(settings, "metadata");
        json_set_object(settings, "optional");
    }
    for (struct lh_entry *at = json_members(carried); at; at = at->next)
        if (lh_entry_v(at) && !is_stale_setting(lh_entry_k(at)))
            json_object_object_add(settings, lh_entry_k(at), json_object_get(lh_entry_v(at)));
    fprintf(out, "{\n  \"model_quant_type\": \"%s\"", ascend_type(scheme));
    for (struct lh_entry *at = json_members(settings); at; at = at->next) {
        fputs(",\n  ", out);
        json_write_string(out, lh_entry_k(at));
        fprintf(out, ": %s", json_compact(lh_entry_v(at)));
    }
    json_object_put(settings);
}

void description_add(struct text_stream *stream, const char *tensor, const struct scheme *scheme)
{
    fputs(",\n  ", stream->file);
    json_write_string(stream->file, tensor);
    fprintf(stream->file, ": \"%s\"", ascend_type(scheme));
}

const char *description_finish(struct text_stream *stream, struct arena *arena)
{
    fputs("\n}\n", stream->file);
    return text_stream_close(stream, arena);
}
