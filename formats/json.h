/* Looks up, sets and prints the values of json-c's trees. */
#pragma once

#include <json-c/json.h>
#include <stdio.h>

#include "base/memory.h"

/* Of a key in a big object, such as a tensor's name. */
enum { MAX_NAME_BYTES = 4096 };

/* Look-ups that accept any `object`, NULL too. They give NULL, or `otherwise`, for a member that
 * is absent, null or of another type. */
json_object *json_member(json_object *object, const char *key);
const char *json_string(json_object *object, const char *key);
int64_t json_integer(json_object *object, const char *key, int64_t otherwise);
double json_number(json_object *object, const char *key, double otherwise);
bool json_flag(json_object *object, const char *key, bool otherwise);

/* The text of a string that holds no NUL; NULL for anything else. */
const char *json_text(json_object *value);

/* The first of an object's members, which are linked by `next`; NULL for anything else. */
struct lh_entry *json_members(json_object *object);

/* 0 for anything but an array. */
size_t json_length(json_object *array);

/* Reads an array of at most `room` non-negative integers. Returns how many, or -1. */
int json_counts(json_object *array, uint64_t *out, int room);

void json_set_string(json_object *object, const char *key, const char *value);
void json_set_text(json_object *object, const char *key, const char *bytes); /* any bytes or NULL */
void json_set_integer(json_object *object, const char *key, int64_t value);
void json_set_number(json_object *object, const char *key, double value); /* null unless finite */
void json_set_flag(json_object *object, const char *key, bool value);

/* Adds an empty object or array under `key`, and returns it. */
json_object *json_set_object(json_object *object, const char *key);
json_object *json_set_array(json_object *object, const char *key);

/* Text that lives as long as `value` stays unchanged. */
const char *json_pretty(json_object *value);
const char *json_compact(json_object *value);

/* Writes `text` quoted and escaped. */
void json_write_string(FILE *out, const char *text);
