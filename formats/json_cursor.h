/* Reads JSON text. Small documents become trees. Big objects (headers, indexes) are walked,
 * and json-c gets one key or value at a time: a tree would cost 2 KiB a tensor and hide
 * duplicate keys. */
#pragma once

#include "base/error.h"
#include "formats/json.h"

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
