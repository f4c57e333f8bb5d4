/* How a checkpoint says that its weights are quantized. A config can only say what to expect:
 * one checkpoint may mix layouts, so each tensor is then judged by its dtypes and shapes. */
#pragma once

#include "base/pattern.h"
#include "base/table.h"
#include "base/text.h"
#include "formats/format.h"
#include "formats/json.h"
#include "quant/scheme.h"

enum { MAX_BLOCK_SHAPES = 8 };

/* For an encoding that is not read. Some models are published in no other. */
#define DECODE_REMEDY                                                                           \
    "dequantize the model with the tool that made it, or use its BF16, FP16 or FP8 weights if " \
    "there are any"

/* What a quantizer's description says of a linear layer. */
struct claim {
    bool is_listed; /* whether it says anything */
    const struct scheme *scheme;
    bool is_per_channel;           /* the weight's scales */
    bool is_static, is_asymmetric; /* the input's */
    uint64_t input_group;          /* channels that share a dynamic scale; 0 for all */
};

/* A regex in compressed-tensors' `ignore`, or in a group's `targets`. */
struct selector {
    struct pattern *pattern;
    struct claim claim;
};

/* Starts zeroed. */
struct dialect {
    struct arena arena;
    const char *name;   /* NULL if the checkpoint names none */
    const char *path;   /* of the file that names it */
    json_object *rules; /* its quantization config; owned */
    struct scale_block blocks[MAX_BLOCK_SHAPES];
    size_t block_count;
    const struct scheme *scheme; /* of all its quantized layers, if it has a name and no format */

    /* The formats that we write too describe each layer. */
    enum format format;
    ARRAY(struct selector) selectors; /* compressed-tensors: regexes, */
    struct table named;               /* and claims by name or class */
    ARRAY(const char *) described;    /* Ascend: tensor names, and their types */
    struct table types;
};

/* Reads the dialect from `config` and the files beside it, or refuses it by name. `folder` and
 * `config` may be NULL. Close the dialect even after a failure. */
int dialect_read(struct dialect *dialect, const char *folder, json_object *config,
                 struct error *err);
void dialect_close(struct dialect *dialect);

/* The dialect that a file of this name describes, or NULL. */
const char *dialect_described_by(const char *file_name);

/* For a dialect that has a format. */
struct claim dialect_claim(const struct dialect *dialect, const char *module);

/* For the readers of single dialects. */
int dialect_add_block(struct dialect *dialect, uint64_t rows, uint64_t cols, struct error *err);
int dialect_add_block_from(struct dialect *dialect, json_object *rules, const char *key,
                           struct error *err);
int dialect_refuse(const struct dialect *dialect, const char *what, struct error *err);
