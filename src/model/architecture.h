/* The numbers and choices that define a model's forward pass, read from its config. */
#pragma once

#include "formats/checkpoint.h"
#include "quant/layer_math.h"
#include "quant/rope.h"
#include "src/model/families.h"

enum { MAX_WIDTH = 1 << 19, MAX_DEPTH = 4096, MAX_STREAMS = 16 };

/* Linear attention by the gated delta rule. Several value heads may share a key head. */
struct delta_heads {
    uint64_t key_heads, value_heads, key_width, value_width;
    uint64_t taps; /* of the convolution */
};

/* Picks the keys that each query attends to (DeepSeek-V3.2). It is not run. */
struct indexer {
    uint64_t heads, width;
    uint64_t reach; /* in a sample no longer than this, it picks them all */
    uint64_t pool;  /* tokens that share a key, in GLM-5.3-Flash; else 0 */

    /* Which layers have one; the others take the picks of the layer before. */
    json_object *types; /* the config's list or string, or NULL */
    uint64_t period, offset;
};

/* See hyper_connections.h. */
struct hyper_connections {
    uint64_t streams; /* 0 for a plain residual stream */
    uint64_t steps;   /* of Sinkhorn's iteration */
    float epsilon;
};

struct architecture {
    const struct family *family;
    uint64_t vocabulary, hidden, intermediate, depth;
    uint64_t heads, kv_heads;
    uint64_t head_width, value_width; /* of a query or key head, and of a value head */
    double epsilon, attention_scale;
    struct rope rope;
    bool has_qk_norms;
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
    json_object *mlp_types;    /* overrides them all; the config's, or NULL */

    /* Where local layers and full ones differ in more than a window. */
    uint64_t period;
    struct rope local_rope;
    struct delta_heads delta;
    uint64_t full_head_width, full_kv_heads;
    bool has_keys_as_values; /* in the full layers */

    struct indexer indexer;
    struct clamped_gating clamped;
    double embedding_scale, output_scale, logit_scale; /* the second, of each block */
    double logit_cap;                                  /* or 0 */

    /* DeepSeek-V4's. */
    struct hyper_connections hyper;
    json_object *pools; /* the config's list of how each layer pools its keys, or NULL */
    uint64_t output_groups, output_rank; /* of attention's first output projection */
    uint64_t hashed_layers;              /* the first ones route by a token's id */

    /* Of families that are not run. */
    uint64_t local_heads;
    json_object *sparse_layers; /* the config's list of them, or its string with commas; or NULL */
};

/* Of a token's state between sublayers. */
static inline uint64_t state_width(const struct architecture *architecture)
{
    return MAX(architecture->hyper.streams, 1) * architecture->hidden;
}

/* Refuses, by name, a family or a setting that the forward pass does not implement. */
int architecture_read(struct architecture *architecture, const struct checkpoint *checkpoint,
                      struct error *err);

/* Its first two steps, which refuse only bad values. The first reads what decides the tensors. It
 * sets err->is_unsupported if the family is unknown, or the config leaves a size out. */
int architecture_read_shapes(struct architecture *architecture, const struct checkpoint *checkpoint,
                             struct error *err);
int architecture_read_arithmetic(struct architecture *architecture,
                                 const struct checkpoint *checkpoint, struct error *err);

/* Refuses the settings that the family's row calls unimplemented. Most of them add tensors. */
void check_variant(const struct family *family, const struct settings *settings);

/* The text model's settings, with its family's defaults. */
struct settings settings_of(const struct checkpoint *checkpoint, struct error *err);

bool is_local_layer(const struct architecture *architecture, size_t layer);

/* Half of a layer. Each name is the usual one, and NULL stands for a step that it lacks:
 *
 *     states = scalar * (states + output_norm(block(norm(states)))) */
struct sublayer_layout {
    const char *name, *norm_name;
    const struct block_kind *block;
    uint64_t window;         /* how many tokens back, itself included, a token attends; 0 for all */
    const struct rope *rope; /* or NULL */
    const char *output_norm_name, *scalar_name;
    const char *routed_norm_name;        /* of the sum of a mixture's routed experts */
    const struct block_kind *connection; /* in place of the sum, with several streams */
};

enum { ATTENTION_SUBLAYER, MLP_SUBLAYER, SUBLAYERS_PER_LAYER };

struct layer_layout {
    struct sublayer_layout sublayers[SUBLAYERS_PER_LAYER];
};

/* Layers from `depth` on are MTP layers. */
struct layer_layout layer_layout_of(const struct architecture *architecture, size_t layer);
