/* What the parts of a tokenizer share. Each part starts zeroed, is read from its member of
 * tokenizer.json, and is freed even after a failure. */
#pragma once

#include "base/text.h"
#include "formats/json.h"

#define NO_TOKEN UINT32_MAX

typedef ARRAY(uint32_t) id_list;

/* The file, the memory that lasts as long as its tokenizer, and the error of the present call. */
struct origin {
    const char *path;
    struct arena *arena;
    struct error *err;
};

/* Both yield -1. `name` may be NULL. */
int refuse_unsupported(const struct origin *origin, const char *kind, const char *name);
int refuse_damaged(const struct origin *origin, const char *kind, json_object *value);

typedef int part_reader(void *part, json_object *json, const struct origin *origin);

/* Calls `read` for `json`; or, if that is a Sequence, for each element of its member `key`. */
int read_sequence(void *part, json_object *json, const char *key, part_reader *read,
                  const struct origin *origin);

/* A lasting copy of a member, which must be a string. */
int keep_string(const struct origin *origin, json_object *object, const char *key,
                struct span *kept);

bool is_token_id(json_object *value);
