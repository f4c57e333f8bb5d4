#include "formats/tokenizer/component.h"

#include "formats/download.h"

int refuse_unsupported(const struct origin *origin, const char *kind, const char *name)
{
    return refuse(origin->err, "%s: the %s %.200s is not supported", origin->path, kind,
                  name ? name : "without a name");
}

int refuse_damaged(const struct origin *origin, const char *kind, json_object *value)
{
    return refuse(origin->err, "%s: bad %s: %.200s" DAMAGE_REMEDY, origin->path, kind,
                  json_compact(value));
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
int read_sequence(void *part, json_object *json, const char *key, part_reader *read,
                  const struct origin *origin)
{
    json_object *elements = json_member(json, key);

    if (json && !text_is(json_string(json, "type"), "Sequence"))
        return read(part, json, origin);
    for (size_t i = 0; i < json_length(elements); i++)
        if (read_sequence(part, json_element(elements, i), key, read, origin))
            return -1;
    return 0;
}

int keep_string(const struct origin *origin, json_object *object, const char *key,
                struct span *kept)
{
    *kept = json_span(json_member(object, key));
    if (!kept->bytes)
        return refuse_damaged(origin, key, object);
    kept->bytes = arena_copy(origin->arena, kept->bytes, kept->size);
    return 0;
}

bool is_token_id(json_object *value)
{
    return json_object_is_type(value, json_type_int) &&
           (uint64_t)json_object_get_int64(value) < NO_TOKEN;
}
