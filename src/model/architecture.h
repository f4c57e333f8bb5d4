/* The numbers and choices that define a model's forward pass, read from its config. */
#pragma once

#include "formats/checkpoint.h"
#include "quant/rope.h"
#include "src/model/families.h"

enum { MAX_WIDTH = 1 << 19, MAX_DEPTH = 4096 };

struct architecture {
    const struct family *family;
    uint64_t vocabulary, hidden, intermediate, depth;
    uint64_t heads, kv_heads;
    uint64_t head_width, value_width; /* of a query or key head, and of a value head */
    double epsilon, attention_scale;
    struct rope rope;
    bool has_head_norms; /* on each query and key head, before RoPE */
    bool is_tied;
    uint64_t window, window_limit; /* a sliding window, or 0; and max_window_layers */
    json_object *layer_types;      /* the config's, or NULL */

    /* Of the latents of MLA. Queries have none if q_rank is 0. */
    uint64_t q_rank, kv_rank;

    /* A mixture of experts, if routing.experts is not 0. */
    struct routing routing;
    bool has_router_bias;
    uint64_t expert_width, shared_width; /* the shared experts are one MLP */
    uint64_t first_sparse, last_sparse, sparse_step;
    json_object *dense_layers; /* exceptions to those; the config's */
};

/* Refuses, by name, a family or a setting that the forward pass does not implement. */
int architecture_read(struct architecture *architecture, const struct checkpoint *checkpoint,
                      struct error *err);

/* Its first two steps, which refuse only bad values. The first reads what decides the tensors. It
 * sets err->is_unsupported if the family is unknown, or the config leaves a size out. */
int architecture_read_shapes(struct architecture *architecture, const struct checkpoint *checkpoint,
                             struct error *err);
int architecture_read_arithmetic(struct architecture *architecture,
                                 const struct checkpoint *checkpoint, struct error *err);

/* Half of a layer: it norms the hidden state, runs a block, and adds the output to the state. */
struct sublayer_layout {
    const char *name, *norm_name; /* the usual ones */
    const struct block_kind *block;
    uint64_t window; /* how many tokens back, itself included, a token attends; 0 for all */
};

enum { ATTENTION_SUBLAYER, MLP_SUBLAYER, SUBLAYERS_PER_LAYER };

struct layer_layout {
    struct sublayer_layout sublayers[SUBLAYERS_PER_LAYER];
};

struct layer_layout layer_layout_of(const struct architecture *architecture, size_t layer);
