/* Reads JSON text, and looks up, sets and prints the values of json-c's trees. */
#pragma once

#include <json-c/json.h>
#include <stdio.h>

#include "base/text.h"

/* Of a key in a big object, such as a tensor's name. */
enum { MAX_NAME_BYTES = 4096 };

/* Look-ups that accept any `object`, and a NULL one or a NULL key. They give NULL, or `otherwise`,
 * for a member that is absent, null or of another type. */
json_object *json_member(json_object *object, const char *key);
const char *json_string(json_object *object, const char *key);
int64_t json_integer(json_object *object, const char *key, int64_t otherwise);
double json_number(json_object *object, const char *key, double otherwise);
bool json_flag(json_object *object, const char *key, bool otherwise);

/* The bytes of a JSON string; `bytes` is NULL for anything else. */
struct span json_span(json_object *value);

/* The text of a string that holds no NUL; NULL for anything else. */
const char *json_text(json_object *value);

/* The first of an object's members, which are linked by `next`; NULL for anything else. */
struct lh_entry *json_members(json_object *object);

/* 0 for anything but an array. */
size_t json_length(json_object *array);

/* NULL past the end, and for anything but an array. */
json_object *json_element(json_object *array, size_t i);

/* Reads an array of at most `room` non-negative integers. Returns how many, or -1. */
int json_counts(json_object *array, uint64_t *out, int room);

void json_set_string(json_object *object, const char *key, const char *value);
void json_set_text(json_object *object, const char *key, const char *bytes); /* any bytes or NULL */
void json_set_integer(json_object *object, const char *key, int64_t value);
void json_set_count(json_object *object, const char *key, uint64_t value);
void json_set_number(json_object *object, const char *key, double value); /* null unless finite */
void json_set_flag(json_object *object, const char *key, bool value);

/* Adds an empty object or array under `key`, and returns it. */
json_object *json_set_object(json_object *object, const char *key);
json_object *json_set_array(json_object *object, const char *key);

/* Adds to the end of an array. */
void json_append_string(json_object *array, const char *value);
json_object *json_append_object(json_object *array);

/* Text that lives as long as `value` stays unchanged. */
const char *json_pretty(json_object *value);
const char *json_compact(json_object *value);

/* Writes `text` quoted and escaped. */
void json_write_string(FILE *out, const char *text);

/* Small documents become trees. Big objects (headers, indexes) are walked, and json-c gets one key
 * or value at a time: a tree would cost 2 KiB a tensor and hide duplicate keys. */
#define JSON_MAX_DEPTH 64
#define JSON_MAX_TREE_BYTES (8 * MIB)
#define JSON_MAX_FILE_BYTES (256 * MIB)

/* Objects and arrays in one tree. Each takes up to 1 KiB there, for as little as 3 bytes of text.
 */
enum { JSON_MAX_CONTAINERS = 200000 };

/* Enough of the grammar to tell where a value ends, before json-c is asked. Starts zeroed. */
struct json_nesting {
    size_t depth, containers;
    bool is_quoted, is_escaped;
};

/* Takes the next byte, and yields whether it lies outside all strings, objects and arrays. */
bool json_nesting_step(struct json_nesting *nesting, char byte);

/* Names what people add to JSON by hand, if that is why parsing stopped at text[at]; else NULL. */
const char *json_typo_at(const char *text, size_t at);

struct json_cursor {
    const char *path; /* for messages */
    const char *text; /* text[size] is NUL */
    size_t size, at;
    json_tokener *tokener;
    struct error *err;
};

typedef int json_visitor(struct json_cursor *cursor, void *context);

/* Has `visit` consume the one value that `text`, or the file, holds. */
int json_visit_text(const char *path, const char *text, size_t size, json_visitor *visit,
                    void *context, struct error *err);
int json_visit_file(const char *path, json_visitor *visit, void *context, struct error *err);

/* Consumes an object, calling `member` to consume the value of each key. */
int json_walk_object(struct json_cursor *cursor,
                     int (*member)(struct json_cursor *cursor, const char *key, void *context),
                     void *context);

/* Consumes an array, calling `element` to consume each value. */
int json_walk_array(struct json_cursor *cursor, json_visitor *element, void *context);

/* Consumes a value of at most `limit` bytes. The caller releases it; JSON's null is NULL. */
int json_take(struct json_cursor *cursor, size_t limit, json_object **value);
int json_skip(struct json_cursor *cursor);

/* The first character of the next value. */
char json_peek(struct json_cursor *cursor);

/* Consumes that character, if it is the wanted one. */
bool json_accept(struct json_cursor *cursor, char wanted);

/* Reads a file that holds one object. The caller releases it; NULL on failure. */
json_object *json_load(const char *path, struct error *err);
json_object *json_parse(const char *path, const char *text, struct error *err);
