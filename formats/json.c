#include "formats/json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/input.h"
#include "formats/download.h"

json_object *json_member(json_object *object, const char *key)
{
    return key ? json_object_object_get(object, key) : NULL;
}

struct span json_span(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return (struct span){ 0 };
    return (struct span){ json_object_get_string(value), json_object_get_string_len(value) };
}

const char *json_text(json_object *value)
{
    struct span text = json_span(value);
    return text.bytes && strlen(text.bytes) == text.size ? text.bytes : NULL;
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

json_object *json_element(json_object *array, size_t i)
{
    return i < json_length(array) ? json_object_array_get_idx(array, i) : NULL;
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

    if (!is_utf8(text))
        for (char *c = text; *c; c++)
            if ((unsigned char)*c >= 0x80)
                *c = '?';
    json_set_string(object, key, text);
    free(text);
}

void json_set_integer(json_object *object, const char *key, int64_t value)
{
    set(object, key, json_object_new_int64(value));
}

void json_set_count(json_object *object, const char *key, uint64_t value)
{
    json_set_integer(object, key, (int64_t)value);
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

void json_append_string(json_object *array, const char *value)
{
    json_object_array_add(array, must(json_object_new_string(value)));
}

json_object *json_append_object(json_object *array)
{
    json_object *element = must(json_object_new_object());

    json_object_array_add(array, element);
    return element;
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

const char *json_typo_at(const char *text, size_t at)
{
    size_t before = at;

    while (before && strchr(" \t\r\n", text[before - 1]))
        before--;
    if (before && text[before - 1] == ',' && (text[at] == '}' || text[at] == ']'))
        return "a comma after the last item";
    if (text[at] == '#' || starts_with(text + at, "//") || starts_with(text + at, "/*"))
        return "a comment";
    return starts_with(text + at, "```") ? "a Markdown fence" : NULL;
}

static int malformed(const struct json_cursor *cursor, const char *cause)
{
    const char *typo = json_typo_at(cursor->text, cursor->at);
    size_t line = 1;

    for (size_t i = 0; i < cursor->at; i++)
        line += cursor->text[i] == '\n';
    return refuse(cursor->err, "%s: bad JSON at line %zu (byte %zu): %s; %s", cursor->path, line,
                  cursor->at, typo ? typo : cause,
                  cursor->at < cursor->size ? "correct it, or restore it from a sound copy"
                                            : "it ends early, so copy or download it again");
}

char json_peek(struct json_cursor *cursor)
{
    cursor->at += strspn(cursor->text + cursor->at, " \t\r\n");
    return cursor->text[cursor->at];
}

bool json_accept(struct json_cursor *cursor, char wanted)
{
    bool found = json_peek(cursor) == wanted;
    cursor->at += found;
    return found;
}

bool json_nesting_step(struct json_nesting *nesting, char byte)
{
    if (nesting->is_escaped) {
        nesting->is_escaped = false;
    } else if (byte == '"') {
        nesting->is_quoted = !nesting->is_quoted;
    } else if (nesting->is_quoted) {
        nesting->is_escaped = byte == '\\';
    } else if (byte == '[' || byte == '{') {
        nesting->depth++;
        nesting->containers++;
    } else if (!nesting->depth) {
        return true;
    } else if (byte == ']' || byte == '}') {
        nesting->depth--;
    }
    return false;
}

static int too_long(const struct json_cursor *cursor, size_t limit)
{
    return refuse(cursor->err, "%s: the JSON value at byte %zu is over the limit of %s",
                  cursor->path, cursor->at, size_text(limit).text);
}

/* Refuses an object or array before its tree has taken the memory. */
static int check_bulk(const struct json_cursor *cursor, size_t limit)
{
    struct json_nesting nesting = { 0 };
    size_t end = cursor->at;

    do
        json_nesting_step(&nesting, cursor->text[end++]);
    while (nesting.depth && end < MIN(cursor->size, cursor->at + limit));
    if (nesting.containers > JSON_MAX_CONTAINERS)
        return refuse(cursor->err,
                      "%s: the JSON value at byte %zu is over the limit of %d objects and arrays",
                      cursor->path, cursor->at, JSON_MAX_CONTAINERS);
    return nesting.depth && end < cursor->size ? too_long(cursor, limit) : 0;
}

int json_take(struct json_cursor *cursor, size_t limit, json_object **value)
{
    json_peek(cursor);
    size_t left = cursor->size - cursor->at + 1; /* the NUL tells json-c that no more will come */

    *value = NULL;
    if (limit > JSON_MAX_CONTAINERS && check_bulk(cursor, limit))
        return -1;
    json_tokener_reset(cursor->tokener);
    *value =
        json_tokener_parse_ex(cursor->tokener, cursor->text + cursor->at, (int)MIN(left, limit));
    enum json_tokener_error problem = json_tokener_get_error(cursor->tokener);
    if (problem == json_tokener_continue && limit < left)
        return too_long(cursor, limit);
    cursor->at = MIN(cursor->at + json_tokener_get_parse_end(cursor->tokener), cursor->size);
    if (problem != json_tokener_success)
        return malformed(cursor, json_tokener_error_desc(problem));
    return 0;
}

int json_skip(struct json_cursor *cursor)
{
    json_object *value;
    int status = json_take(cursor, JSON_MAX_TREE_BYTES, &value);

    json_object_put(value);
    return status;
}

int json_walk_object(struct json_cursor *cursor,
                     int (*member)(struct json_cursor *cursor, const char *key, void *context),
                     void *context)
{
    if (!json_accept(cursor, '{'))
        return malformed(cursor, "expected an object");
    if (json_accept(cursor, '}'))
        return 0;
    do {
        json_object *key;
        if (json_peek(cursor) != '"')
            return malformed(cursor, "expected a quoted name");
        if (json_take(cursor, MAX_NAME_BYTES, &key))
            return -1;
        int status = !json_text(key)             ? malformed(cursor, "a name holds a NUL")
                     : !json_accept(cursor, ':') ? malformed(cursor, "expected ':'")
                                                 : member(cursor, json_text(key), context);
        json_object_put(key);
        if (status)
            return -1;
    } while (json_accept(cursor, ','));
    return json_accept(cursor, '}') ? 0 : malformed(cursor, "expected ',' or '}'");
}

int json_walk_array(struct json_cursor *cursor, json_visitor *element, void *context)
{
    if (!json_accept(cursor, '['))
        return malformed(cursor, "expected an array");
    if (json_accept(cursor, ']'))
        return 0;
    do {
        if (element(cursor, context))
            return -1;
    } while (json_accept(cursor, ','));
    return json_accept(cursor, ']') ? 0 : malformed(cursor, "expected ',' or ']'");
}

int json_visit_text(const char *path, const char *text, size_t size, json_visitor *visit,
                    void *context, struct error *err)
{
    struct json_cursor cursor = { .path = path, .text = text, .size = size, .err = err };

    /* json-c's own check lets surrogates and overlong forms through, which no loader takes. */
    cursor.at = utf8_valid_size(text, size);
    if (cursor.at < size)
        return malformed(&cursor, "not UTF-8");
    cursor.at = 0;
    cursor.tokener = must(json_tokener_new_ex(JSON_MAX_DEPTH));
    json_tokener_set_flags(cursor.tokener, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    int status = visit(&cursor, context);
    json_peek(&cursor);
    if (!status && cursor.at != size)
        status = malformed(&cursor, "more text after the end");
    json_tokener_free(cursor.tokener);
    return status;
}

int json_visit_file(const char *path, json_visitor *visit, void *context, struct error *err)
{
    size_t size;
    char *text = read_whole_file(path, JSON_MAX_FILE_BYTES, &size, err);

    if (!text)
        return -1;
    size_t mark = starts_with(text, UTF8_BOM) ? strlen(UTF8_BOM) : 0;
    bool failed = check_download(path, text, size, err) ||
                  json_visit_text(path, text + mark, size - mark, visit, context, err);
    free(text);
    return failed ? -1 : 0;
}

static int take_object(struct json_cursor *cursor, void *out)
{
    if (json_peek(cursor) != '{')
        return malformed(cursor, "expected an object in UTF-8");
    return json_take(cursor, JSON_MAX_TREE_BYTES, out);
}

json_object *json_load(const char *path, struct error *err)
{
    json_object *object = NULL;

    if (json_visit_file(path, take_object, &object, err) == 0)
        return object;
    json_object_put(object);
    return NULL;
}

json_object *json_parse(const char *path, const char *text, struct error *err)
{
    json_object *object = NULL;

    if (json_visit_text(path, text, strlen(text), take_object, &object, err) == 0)
        return object;
    json_object_put(object);
    return NULL;
}
