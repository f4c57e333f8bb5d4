/* A kind of block: a table of its tensors, and how to run it. Binding a checkpoint, sketching one,
 * `fit`, `verify`, smoothing and rotation all walk that table. */
#pragma once

#include "base/error.h"
#include "quant/matrix.h"

enum role {
    ROLE_PROJECTION, /* the only role that is quantized */
    ROLE_EMBEDDING,
    ROLE_HEAD,
    ROLE_ROUTER,
    ROLE_TOWER,         /* any part of a vision or audio encoder */
    ROLE_READ_AS_FLOAT, /* a projection that servers use outside a quantized matrix product */
    ROLE_EXPERT_STACK,  /* all the experts of a layer, in a tensor that we cannot split */
    ROLE_UNKNOWN,
    ROLE_COUNT,
};

/* How tensor parallelism shares a weight among devices. */
enum split { SPLIT_NONE, SPLIT_ROWS, SPLIT_COLUMNS, SPLIT_KEY_HEADS };

/* How servers treat a linear. */
struct usage {
    enum role role;
    enum split split;
    const char *fused; /* the name of the matrix that they join it into, or NULL */
};

/* Where activations live. Each space but the first can be rotated. */
enum space { SPACE_FIXED, SPACE_STREAM, SPACE_VALUES, SPACE_QUERY_LATENT, SPACE_COUNT };

enum part_type {
    PART_LINEAR, /* the default */
    PART_NORM,
    PART_VECTOR,
    PART_CONVOLUTION,
    PART_MATRIX,  /* of floats, and no linear's */
    PART_INDICES, /* a matrix of integers */
};

/* Which setting gives a linear a bias. Where there are files, they decide. */
enum bias_setting {
    BIAS_NEVER,
    BIAS_QKV,
    BIAS_OUTPUT,
    BIAS_MLP,
    BIAS_ROUTER,
    BIAS_ALWAYS,
    BIAS_COUNT
};

/* What a linear reads, if no other part of its block produces that. */
enum {
    BLOCK_INPUT = -1, /* the normed states */
    FLOAT_INPUT = -2, /* an input that servers never round, so that it needs no smoothing */
};

/* A row of a block's table. */
struct block_part {
    const char *name;
    enum part_type type;
    int rows, cols; /* indexes of the block's sizes; if one is 0, the model lacks the part */
    int reads;      /* of a linear: the part whose rows scale the channels of its input */
    enum space writes;
    struct usage usage;
    const char *const *other_names; /* of a vector, in some releases */
    enum bias_setting bias;
    bool has_long_tail; /* its input has rare values far above the rest */
    bool is_16_bit;     /* of a vector: stored as the weights are, and not in F32 */
};

/* Which channel of a linear's input a row of its producer makes. Rows come in groups of `period`,
 * whose first `skip` feed something else; the rest make channels from group * stride on. */
struct channel_map {
    uint64_t period, skip, stride;
};

static inline bool makes_channel(struct channel_map map, uint64_t row)
{
    return row % map.period >= map.skip;
}

static inline uint64_t channel_of(struct channel_map map, uint64_t row)
{
    return row / map.period * map.stride + row % map.period - map.skip;
}

enum { MAX_BLOCK_SIZES = 16, MAX_EXPERTS = 65536 };

struct block_sizes {
    uint64_t of[MAX_BLOCK_SIZES];
    struct channel_map values; /* of the part that writes SPACE_VALUES */
    uint64_t pool_width;       /* the values that a run takes from the pool, for each token */
    uint64_t scratch_rows;     /* of a worker's scratch, each as long as the longest sample */

    /* A bit for each part whose output meets a norm, a clamp or the like before a linear reads it.
     * Rescaling its rows would change the model. */
    unsigned fixed_parts;
};

/* A convolution is depthwise: [channels, 1, taps]. */
static inline bool has_columns(const struct block_part *part)
{
    return part->type != PART_NORM && part->type != PART_VECTOR;
}

static inline bool has_part(const struct block_sizes *sizes, const struct block_part *part)
{
    return sizes->of[part->rows] && (!has_columns(part) || sizes->of[part->cols]);
}

struct architecture;
struct block;
struct pass;
struct settings;

struct block_kind {
    const struct block_part *parts;
    size_t part_count;
    unsigned fingerprint; /* tells a family's kinds apart in statistics files; never changes */
    const char *name;     /* in its layer, if not self_attn or mlp; "" for none */
    bool has_experts;
    int cached_keys, cached_values; /* the parts that fill a cache that can be quantized; or 0 */
    bool has_pools; /* it attends beyond its window, to entries that are pooled from tokens */

    /* For a kind that stands for several: the one that a layer has. Else NULL. */
    const struct block_kind *(*for_layer)(const struct architecture *architecture, size_t layer);

    /* Reads its own settings from the config; NULL if it has none. */
    void (*read)(struct architecture *architecture, const struct settings *settings);
    struct block_sizes (*measure)(const struct architecture *architecture);

    /* x and out are [tokens, hidden]: the normed states, and what is to be added to them. */
    int (*run)(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err);
};

extern const struct block_kind attention_block, latent_attention_block, mlp_block, mixture_block;
extern const struct block_kind indexed_attention_block, two_width_attention_block, delta_net_block,
    packed_delta_net_block, parallel_mixture_block, pooled_attention_block, hashed_mixture_block;

/* Of families that are not run. */
extern const struct block_kind step_attention_block, step_mixture_block, kda_block;

/* The MLPs inside a mixture. */
extern const struct block_kind routed_expert_block, shared_expert_block;

/* These have only a table and sizes; see hyper_connections.h. */
extern const struct block_kind attention_connection, mlp_connection, head_connection;
