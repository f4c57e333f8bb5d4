/* A checkpoint in memory: tests build one and write it, or read one back (output.h). */
#pragma once

#include "tests/support/files.h"
#include "tests/support/numbers.h"

#define INDEX_NAME "model.safetensors.index.json"

struct shape {
    int rank;
    size_t dims[8];
};

#define SHAPE(...) ((struct shape){ COUNT_OF(((size_t[]){ __VA_ARGS__ })), { __VA_ARGS__ } })
#define SCALAR ((struct shape){ 0 })

/* How a weight is stored. Blocks tile its last two axes; a side of 0 spans the whole axis. */
struct encoding {
    enum dtype dtype, scale_dtype; /* no scale dtype: plain floats */
    size_t block_rows, block_cols;
    const char *scale_name; /* replaces the "weight" of the name; NULL adds "_scale_inv" */
};

#define BLOCK_FP8 ((struct encoding){ E4M3, F32, 128, 128, NULL })
#define BLOCK_FP8_RULES "{'quant_method': 'fp8', 'fmt': 'e4m3', 'weight_block_size': [128, 128]}"

struct tensor {
    struct tensor *next;
    const char *name;
    enum dtype dtype;
    struct shape shape;
    uint8_t *data; /* NULL for a hole in the file */
    int shard;     /* from 0 */

    struct tensor *scale, *zero_point;
    struct encoding encoding;
    bool is_part; /* of the encoding of another tensor, so not expected in a float output */
};

struct model {
    struct tensor *first, *last;
    json_object *config; /* NULL for none */
    int shard;           /* where tensors are being added; in the end, the last shard */
    uint64_t seed;
};

#define EACH_TENSOR(item, model) \
    for (struct tensor * (item) = (model)->first; (item); (item) = (item)->next)

/* A BF16 Llama by its config, with `rules` as its quantization_config unless they are NULL. */
struct model *new_model(const char *rules);
void set_config(struct model *model, const char *pointer, const char *json);

struct tensor *add_hole(struct model *model, const char *name, enum dtype dtype,
                        struct shape shape);

/* Small values in wide floats; any finite code in the other dtypes. */
struct tensor *add_random(struct model *model, const char *name, enum dtype dtype,
                          struct shape shape);

/* Random codes, and a grid of random scales. Tests may reshape the scale afterwards. */
struct tensor *add_encoded(struct model *model, const char *name, struct encoding encoding,
                           struct shape shape);

struct tensor *find_tensor(const struct model *model, const char *name); /* or NULL */
size_t element_count(struct shape shape);
size_t tensor_bytes(const struct tensor *tensor);

double value_at(const struct tensor *tensor, size_t i);
void set_value(struct tensor *tensor, size_t i, double value);
void fill(struct tensor *tensor, double value);

/* What element `i` stands for: (code - zero point) * scale, in one F32 product. */
float weight_at(const struct tensor *tensor, size_t i);

const char *shard_name(const struct model *model, int shard);

/* Writes the shards, the config, and an index if there are several shards. */
void write_model(const struct model *model, const char *folder);

/* A safetensors file with exactly this header, followed by `data_size` zeros. */
void write_raw_shard(const char *path, const char *header, size_t data_size);
