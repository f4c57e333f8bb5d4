/* Files, text and JSON. Each test is a process of its own, so nothing is ever freed, and any
 * failure here aborts it with a message. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>
#include <stddef.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

/* Strings, ending in NULL. */
#define LIST(...) ((const char *const[]){ __VA_ARGS__, NULL })

struct bytes {
    char *data; /* with a NUL after it */
    size_t size;
};

void require(bool condition, const char *subject);
void *zeroed(size_t size) __attribute__((returns_nonnull));
char *text(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
bool matches(const char *glob, const char *name);

bool exists(const char *path);
size_t file_size(const char *path);
struct bytes read_file(const char *path);

/* These make any missing folders on the way. */
void write_file(const char *path, const void *data, size_t size);
void write_text(const char *path, const char *content);
void make_link(const char *path, const char *target);
void move_file(const char *from, const char *to);

void resize_file(const char *path, size_t size);
void flip_byte(const char *path, size_t at);
void set_modified(const char *path, long seconds);
void remove_tree(const char *path);

/* The sorted relative paths of all that is not a folder, at any depth, ending in NULL. */
const char **list_files(const char *folder);

/* To spare escapes, single quotes in `source` stand for double ones. */
char *requoted(const char *source);
json_object *parse_json(const char *source);

/* NULL unless the `size` bytes are one well-formed value in UTF-8. */
json_object *parse_strict_json(const char *source, size_t size);
json_object *read_json(const char *path);

/* By JSON pointer, such as "/metadata/total_size". Absent is NULL, "" or 0. */
json_object *json_at(json_object *root, const char *pointer);
const char *string_at(json_object *root, const char *pointer);
size_t count_at(json_object *root, const char *pointer);
