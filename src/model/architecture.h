/* The numbers and choices that define a model's forward pass, read from its config. */
#pragma once

#include "formats/checkpoint.h"
#include "quant/rope.h"
#include "quant/routing.h"

struct architecture {
    const char *model_type;
    uint64_t vocabulary, hidden, intermediate, depth;
    uint64_t heads, kv_heads;
    uint64_t head_width, value_width; /* of a query or key head, and of a value head */
    double epsilon, attention_scale;
    struct rope rope;
    bool has_head_norms; /* on each query and key head, before RoPE */
    bool is_tied;
    /* As in its releases; where there are files, they decide. */
    bool has_qkv_biases, has_output_bias, has_f32_router, has_dense_predictor;
    uint64_t window, first_windowed; /* a sliding window, or 0; and the layer that it starts at */
    json_object *layer_types;        /* overrides first_windowed; the config's */

    /* Latent attention (MLA), if kv_rank is not 0. Queries have a latent if q_rank is not. */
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

/* How many tokens back, itself included, a token of this layer attends; 0 for all. */
uint64_t attention_window(const struct architecture *architecture, size_t layer);

bool is_sparse_layer(const struct architecture *architecture, size_t layer);
