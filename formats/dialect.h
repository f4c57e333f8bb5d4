/* How a checkpoint says that its weights are quantized. A config can only say what to expect:
 * one checkpoint may mix layouts, so each tensor is then judged by its dtypes and shapes. */
#pragma once

#include "formats/json.h"

enum { MAX_BLOCK_SHAPES = 8 };

/* How many rows and columns share a scale. */
struct scale_block {
    uint64_t rows, cols;
};

struct dialect {
    const char *name;   /* NULL if the checkpoint names none */
    const char *path;   /* of the file that names it */
    json_object *rules; /* its quantization config; owned */
    bool has_int8;      /* whether I8 weights are quantized values */
    struct scale_block blocks[MAX_BLOCK_SHAPES];
    size_t block_count;
};

/* Reads the dialect from `config` and the files beside it, or refuses it by name. `folder` and
 * `config` may be NULL. Close the dialect even after a failure. */
int dialect_read(struct dialect *dialect, const char *folder, json_object *config,
                 struct arena *arena, struct error *err);
void dialect_close(struct dialect *dialect);

/* For the readers of single dialects. */
int dialect_add_block(struct dialect *dialect, uint64_t rows, uint64_t cols, struct error *err);
int dialect_add_block_from(struct dialect *dialect, json_object *rules, const char *key,
                           struct error *err);
int dialect_refuse(const struct dialect *dialect, const char *what, struct error *err);
