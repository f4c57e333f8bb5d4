#include "formats/tokenizer/component.h"

int refuse_unsupported(const struct origin *origin, const char *kind, const char *name)
{
    return refuse(origin->err, "%s: the %s %.200s is not supported", origin->path, kind,
                  name ? name : "without a name");
}

int refuse_damaged(const struct origin *origin, const char *kind, json_object *value)
{
    return refuse(origin->err, "%s: bad %s: %.200s; download the file again", origin->path, kind,
                  json_compact(value));
}

struct span json_span(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return (struct span){ 0 };
    return (struct span){ json_object_get_string(value), json_object_get_string_len(value) };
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
