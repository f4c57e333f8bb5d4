#include "formats/json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

json_object *json_member(json_object *object, const char *key)
{
    return json_object_object_get(object, key);
}

const char *json_text(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return NULL;
    const char *text = json_object_get_string(value);
    return strlen(text) == (size_t)json_object_get_string_len(value) ? text : NULL;
}

const char *json_string(json_object *object, const char *key)
{
    return json_text(json_member(object, key));
}

int64_t json_integer(json_object *object, const char *key, int64_t otherwise)
{
    json_object *value = json_member(object, key);
    return json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : otherwise;
}

double json_number(json_object *object, const char *key, double otherwise)
{
    json_object *value = json_member(object, key);
    bool is_number =
        json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int);
    return is_number ? json_object_get_double(value) : otherwise;
}

bool json_flag(json_object *object, const char *key, bool otherwise)
{
    json_object *value = json_member(object, key);
    return json_object_is_type(value, json_type_boolean) ? json_object_get_boolean(value)
                                                         : otherwise;
}

struct lh_entry *json_members(json_object *object)
{
    struct lh_table *members = json_object_get_object(object);
    return members ? members->head : NULL;
}

size_t json_length(json_object *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

int json_counts(json_object *array, uint64_t *out, int room)
{
    size_t count = json_length(array);

    if (!json_object_is_type(array, json_type_array) || count > (size_t)room)
        return -1;
    for (size_t i = 0; i < count; i++) {
        json_object *item = json_object_array_get_idx(array, i);
        int64_t value = json_object_get_int64(item);
        /* json-c clamps what does not fit. */
        if (!json_object_is_type(item, json_type_int) || value < 0 || value == INT64_MAX)
            return -1;
        out[i] = value;
    }
    return (int)count;
}

static json_object *set(json_object *object, const char *key, json_object *value)
{
    json_object_object_add(object, key, must(value));
    return value;
}

void json_set_string(json_object *object, const char *key, const char *value)
{
    set(object, key, json_object_new_string(value));
}

void json_set_text(json_object *object, const char *key, const char *bytes)
{
    if (!bytes) {
        json_object_object_add(object, key, NULL);
        return;
    }
    char *text = must(strdup(bytes));

    for (char *c = is_utf8(text) ? "" : text; *c; c++)
        if ((unsigned char)*c >= 0x80)
            *c = '?';
    json_set_string(object, key, text);
    free(text);
}

void json_set_integer(json_object *object, const char *key, int64_t value)
{
    set(object, key, json_object_new_int64(value));
}

void json_set_number(json_object *object, const char *key, double value)
{
    char text[32];

    snprintf(text, sizeof text, "%.9g", value);
    json_object_object_add(object, key,
                           isfinite(value) ? json_object_new_double_s(value, text) : NULL);
}

void json_set_flag(json_object *object, const char *key, bool value)
{
    set(object, key, json_object_new_boolean(value));
}

json_object *json_set_object(json_object *object, const char *key)
{
    return set(object, key, json_object_new_object());
}

json_object *json_set_array(json_object *object, const char *key)
{
    return set(object, key, json_object_new_array());
}

static const char *serialize(json_object *value, int flags)
{
    flags |= JSON_C_TO_STRING_NOSLASHESCAPE;
    return must((char *)json_object_to_json_string_ext(value, flags));
}

const char *json_pretty(json_object *value)
{
    return serialize(value, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
}

const char *json_compact(json_object *value)
{
    return serialize(value, JSON_C_TO_STRING_PLAIN);
}

void json_write_string(FILE *out, const char *text)
{
    json_object *value = must(json_object_new_string(text));

    fputs(json_compact(value), out);
    json_object_put(value);
}
