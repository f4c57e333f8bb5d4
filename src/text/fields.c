#include "src/text/fields.h"

#include <math.h>
#include <string.h>

#include "formats/json.h"

enum { PATH_BYTES = 120, ALL_NAMES_BYTES = 2000 };

bool is_blank_value(json_object *value)
{
    switch (json_object_get_type(value)) {
    case json_type_string:
        return !json_span(value).size;
    case json_type_array:
        return !json_length(value);
    case json_type_double:
        return isnan(json_object_get_double(value));
    default:
        return !value;
    }
}

json_object *first_field(json_object *object, const char *const *keys)
{
    for (; *keys; keys++)
        if (!is_blank_value(json_member(object, *keys)))
            return json_member(object, *keys);
    return NULL;
}

json_object *first_string(json_object *object, const char *const *keys)
{
    for (; *keys; keys++)
        if (json_span(json_member(object, *keys)).size)
            return json_member(object, *keys);
    return NULL;
}

bool has_blank_field(json_object *object, const char *const *keys)
{
    json_object *value;

    for (; *keys; keys++)
        if (json_object_object_get_ex(object, *keys, &value) && is_blank_value(value))
            return true;
    return false;
}

static int take_value(struct json_cursor *cursor, void *value)
{
    return json_take(cursor, JSON_MAX_TREE_BYTES, value);
}

void decode_fields(json_object *object, const char *const *keys)
{
    for (; *keys; keys++) {
        const char *text = json_string(object, *keys);
        if (!text || (*text != '[' && *text != '{'))
            continue;
        struct error not_json = { 0 };
        json_object *value = NULL;
        if (json_visit_text("", text, strlen(text), take_value, &value, &not_json))
            json_object_put(value);
        else
            json_object_object_add(object, *keys, value);
    }
}

/* The mark is json-c's user data. Numbers have none: json-c keeps their spelling there. */
static bool can_hold_text(json_object *value)
{
    enum json_type type = json_object_get_type(value);
    return type == json_type_string || type == json_type_array || type == json_type_object;
}

json_object *mark_used(json_object *value)
{
    if (can_hold_text(value))
        json_object_set_userdata(value, value, NULL);
    return value;
}

struct span use_text(json_object *value)
{
    if (is_blank_value(mark_used(value)))
        return span_of("");
    return json_span(value).bytes ? json_span(value) : span_of(json_compact(value));
}

enum { HOLDS_USED = 1, HOLDS_UNUSED = 2 };

/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
static unsigned survey(json_object *value)
{
    unsigned found = json_span(value).size ? HOLDS_UNUSED : 0;

    if (can_hold_text(value) && json_object_get_userdata(value))
        return HOLDS_USED;
    for (size_t i = 0; i < json_length(value); i++)
        found |= survey(json_element(value, i));
    for (struct lh_entry *member = json_members(value); member; member = member->next)
        found |= survey(lh_entry_v(member));
    return found;
}

static bool is_listed(const char *names, const char *name)
{
    size_t size = strlen(name);

    for (const char *at = names; (at = strstr(at, name)); at++)
        if ((at == names || at[-1] == ' ') && (!at[size] || at[size] == ','))
            return true;
    return false;
}

static void add_name(struct unused_fields *unused, const char *name)
{
    if (is_listed(buffer_span(&unused->names).bytes, name))
        return;
    if (unused->names.size > ALL_NAMES_BYTES) {
        unused->has_more = true;
        return;
    }
    buffer_append(&unused->names, span_of(unused->names.size ? ", " : ""));
    buffer_append(&unused->names, span_of(name));
}

/* Names the largest parts of which nothing was used. `path` is "" for the record itself. */
/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
static void add_parts(struct unused_fields *unused, json_object *value, const char *path)
{
    unsigned found = survey(value);

    if (!(found & HOLDS_UNUSED))
        return;
    if (*path && !(found & HOLDS_USED)) {
        add_name(unused, path);
        return;
    }
    for (size_t i = 0; i < json_length(value); i++)
        add_parts(unused, json_element(value, i), path);
    for (struct lh_entry *member = json_members(value); member; member = member->next) {
        const char *key = lh_entry_k(member);
        char inner[PATH_BYTES];
        snprintf(inner, sizeof inner, "%s%s%s", path, *path ? "." : "", *key ? key : "\"\"");
        inner[utf8_valid_size(inner, strlen(inner))] = '\0';
        add_parts(unused, lh_entry_v(member), inner);
    }
}

void unused_fields_add(struct unused_fields *unused, json_object *record)
{
    add_parts(unused, record, "");
}
