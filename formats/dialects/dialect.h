/* How a checkpoint says that its weights are quantized. A config can only say what to expect:
 * one checkpoint may mix layouts, so each tensor is then judged by its dtypes and shapes. */
#pragma once

#include "base/pattern.h"
#include "formats/format.h"
#include "formats/tensor.h"
#include "quant/scheme.h"

enum { MAX_BLOCK_SHAPES = 8 };

/* For an encoding that is not read. Some models are published in no other. */
#define DECODE_REMEDY                                                                           \
    "dequantize the model with the tool that made it, or use its BF16, FP16 or FP8 weights if " \
    "there are any"

/* What a quantizer's description says of a linear. */
struct claim {
    bool is_listed;              /* whether it says anything */
    const struct scheme *scheme; /* the nearest of ours; NULL for float */
    struct encoding inputs;
    bool is_static;      /* the inputs' scale */
    bool is_per_channel; /* the weights' scales */

    /* Of weights that have a packing: those of 4 bits, or with a group index. */
    bool is_packed, has_zero_points, has_group_index;
    bool is_read_only; /* we write no such weights, so the scheme is an 8-bit one */
};

/* A regex in compressed-tensors' `ignore`, or in a group's `targets`. */
struct selector {
    struct pattern *pattern;
    struct claim claim;
};

/* Starts zeroed. */
struct dialect {
    struct arena arena;
    const struct dialect_kind *kind;
    const char *name;   /* NULL if the checkpoint names none */
    const char *path;   /* of the file that names it */
    json_object *rules; /* its quantization config; owned */
    struct scale_block blocks[MAX_BLOCK_SHAPES];
    size_t block_count;
    const struct scheme *scheme; /* of all its quantized linears, if it has a name and no format */
    bool has_packed_codes;       /* whether it announces 4 bits, or another packing */
    const char *narrow_inputs;   /* "NVFP4", if servers round some inputs to 4 bits */
    bool may_have_zero_biases;   /* as parameters of the model itself */

    /* The formats that we write too describe each linear. */
    enum format format;
    ARRAY(struct selector) selectors; /* compressed-tensors: regexes, */
    struct table named;               /* and claims by name or class */
    ARRAY(const char *) described;    /* Ascend: tensor names, and their types */
    struct table types;
};

struct pairing;

/* Each is defined in its own file, and listed in dialect.c. */
struct dialect_kind {
    const char *quant_method;

    /* Reads dialect->rules: declares the sizes of scale blocks, and refuses what we cannot decode.
     */
    int (*read)(struct dialect *dialect, struct error *err);

    /* Takes each stored tensor as a plain one, and gives those that hold codes their parts and
     * their storage. It may leave the grid to follow from the shapes. NULL stands for
     * pair_usually(). */
    int (*pair)(struct pairing *pairing, struct tensor *tensor);

    struct claim (*claim)(const struct dialect *dialect,
                          const char *module); /* if it has a format */
    const char *description; /* a glob, if the tool describes its output beside config.json */
};

extern const struct dialect_kind fp8_dialect, fbgemm_dialect, mxfp8_dialect, modelopt_dialect,
    row_int8_dialect, block_int8_dialect, mxfp4_dialect, awq_dialect, gptq_dialect, quark_dialect,
    compressed_tensors_dialect, ascend_dialect;

/* Reads the dialect from `config` and the files beside it, or refuses it by name. `folder` and
 * `config` may be NULL. Close the dialect even after a failure. */
int dialect_read(struct dialect *dialect, const char *folder, json_object *config,
                 struct error *err);
void dialect_close(struct dialect *dialect);

enum { CACHE_KEYS, CACHE_VALUES, CACHE_HALVES };

/* For a cache of each code: the tensors in an attention module. Only INT8 needs its offsets. */
struct cache_names {
    const char *scale, *offset;
};
extern const struct cache_names cache_names[CODE_COUNT][CACHE_HALVES];

/* The code that the folder gives the KV cache; CODE_FLOAT if it gives none that we write too. */
enum code dialect_cache_code(const struct dialect *dialect);

/* In any way, known or not. */
bool dialect_quantizes_cache(const struct dialect *dialect);

/* The dialect that a file of this name describes, or NULL. */
const char *dialect_described_by(const char *file_name);

/* For a dialect that has a format. */
struct claim dialect_claim(const struct dialect *dialect, const char *module);

/* For the readers of single dialects. */
int dialect_add_block(struct dialect *dialect, uint64_t rows, uint64_t cols, struct error *err);
int dialect_add_block_from(struct dialect *dialect, json_object *rules, const char *key,
                           struct error *err);
int dialect_refuse(const struct dialect *dialect, const char *what, struct error *err);
int dialect_refuse_setting(struct dialect *dialect, json_object *settings, const char *key,
                           struct error *err);
