/* Looks up the fields of a record, and keeps account of which were used, so that no text is left
 * out in silence. Lists of keys end in NULL. */
#pragma once

#include "formats/json.h"

/* Whether it is null, "" or []; or NaN, which pandas has for a missing value. */
bool is_blank_value(json_object *value);

/* The value of the first of `keys` that is not blank, and of the first that is also a string. */
json_object *first_field(json_object *object, const char *const *keys);
json_object *first_string(json_object *object, const char *const *keys);

/* Whether one of `keys` is there with a blank value. */
bool has_blank_field(json_object *object, const char *const *keys);

/* Tables often hold a list or an object as a string of JSON. This puts the value in its place. */
void decode_fields(json_object *object, const char *const *keys);

/* Both count `value`, and all in it, as used. use_text() yields a string's bytes, nothing for a
 * blank, and the JSON of anything else. */
json_object *mark_used(json_object *value);
struct span use_text(json_object *value);

/* Starts zeroed; release `names.bytes` with free(). */
struct unused_fields {
    struct buffer names; /* "id, messages.name" */
    bool has_more;       /* than there is room to name */
};

/* Adds the fields of `record` that hold text and were not used. */
void unused_fields_add(struct unused_fields *unused, json_object *record);
