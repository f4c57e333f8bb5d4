/* The model families that requant can run. Each is one row: its blocks, its names, and what holds
 * where its config is silent. */
#pragma once

#include "quant/routing.h"
#include "src/model/blocks/block.h"

/* Which layers have a sliding window. */
struct windowing {
    enum { WINDOW_ALL, WINDOW_FROM_LIMIT, WINDOW_EVEN_BELOW_LIMIT } layers; /* max_window_layers */
    bool has_switch;      /* use_sliding_window must be set */
    bool has_layer_types; /* which override `layers` */
    uint64_t usual_size;
};

/* What a family's config calls the settings of its mixtures. NULL for one that it lacks:
 * transformers ignores such a key, should the config have it. */
struct mixture_keys {
    const char *expert_width, *routed_scale, *least_sum;
    const char *shared_count, *gated_shared_width; /* the second has a gate of its own */
    const char *first_sparse, *last_sparse, *sparse_step, *dense_layers;
};

/* The layers that are a mixture of experts. */
struct mixture {
    struct mixture_keys keys;
    struct routing routing;
    bool has_normalize_flag; /* norm_topk_prob counts */
    bool has_router_bias, has_f32_router;
};

/* A component of a name as the blocks' tables have it, and as a family has. */
struct rename {
    const char *usual, *own;
};

enum { MAX_RENAMES = 4 };

struct family {
    const char *model_type;
    const struct block_kind *attention;
    const struct mixture *mixture;     /* NULL for a dense model */
    const struct windowing *windowing; /* or NULL */
    struct rename renames[MAX_RENAMES];

    uint64_t head_width; /* 0 for hidden / heads */
    double rotary_share; /* 0 for all of a head */
    double theta;        /* 0 for 10000 */
    double epsilon;      /* 0 for 1e-6 */
    bool has_head_norms, may_have_head_norms, is_interleaved;
    bool has_qkv_biases, lacks_output_bias, has_dense_mtp;

    /* Release 0.3.0 could not run it, and so took --method rtn for the default. */
    bool was_only_rounded;
};

/* Ends in a row with no model_type. */
extern const struct family families[];

/* NULL if there is none. */
const struct family *family_named(const char *model_type);

/* `renames` has MAX_RENAMES entries, of which any may be empty. */
const char *own_name(const struct rename *renames, const char *usual);

/* The linear that some family calls so, or NULL. A name must have the same usage in every kind of
 * block: `verify` and families that requant cannot run have nothing but the name to go by. */
const struct block_part *linear_part_named(const char *leaf);
