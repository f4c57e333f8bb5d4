/* The model families whose tensors requant knows. Each is one row: its blocks, its names, and what
 * holds where its config is silent. */
#pragma once

#include "quant/routing.h"
#include "src/model/blocks/block.h"
#include "src/model/settings.h"

/* Which layers are local: they have a sliding window, or linear attention. */
enum local_layers {
    LOCAL_ALL,
    LOCAL_FROM_LIMIT, /* max_window_layers */
    LOCAL_EVEN_BELOW_LIMIT,
    LOCAL_PERIODIC, /* all but the last of each period */
};

struct windowing {
    enum local_layers layers;
    bool has_switch;      /* use_sliding_window must be set */
    bool has_layer_types; /* which override `layers` */
    uint64_t usual_size;
    const char *period_key; /* or NULL */
    uint64_t usual_period;
    bool is_linear;    /* they have linear attention, and no window */
    bool has_own_rope; /* which is plain */
    bool ends_full;    /* whatever the config says of the last layer */
};

/* What a family's config calls the settings of its mixtures. NULL for one that it lacks:
 * transformers ignores such a key, should the config have it. */
struct mixture_keys {
    const char *expert_width, *routed_scale, *least_sum;
    const char *shared_count, *gated_shared_width; /* the second has a gate of its own */
    const char *first_sparse, *last_sparse, *sparse_step, *dense_layers;
    const char *sparse_layers; /* lists them; overrides those */
    const char *layer_types;   /* "dense" or "sparse" for each; overrides those */
    const char *is_enabled;    /* a flag, in a family that has dense models too */
};

/* The layers that are a mixture of experts. */
struct mixture {
    struct mixture_keys keys;
    struct routing routing;
    bool has_normalize_flag; /* norm_topk_prob counts */
    bool has_router_bias;
    bool has_shared_in_layer; /* the shared expert's name is beside the mixture's, not under it */
    bool has_biases;          /* on the router's logits, and on all linears of the experts */
    const struct block_kind *block; /* NULL for mixture_block */
};

/* A component of a name as the blocks' tables have it, and as a family has. */
struct rename {
    const char *usual, *own;
};

enum { MAX_RENAMES = 6 };

/* What norms queries and keys, before RoPE. */
enum qk_norms { QK_NORMS_NONE, QK_NORMS_BY_HEAD, QK_NORMS_IF_STATED, QK_NORMS_ACROSS_HEADS };

/* What multiplies attention's scores. */
enum score_scale {
    SCORES_BY_HEAD_WIDTH, /* its inverse root */
    SCORES_BY_SCALAR,     /* that of query_pre_attn_scalar */
    SCORES_BY_MULTIPLIER, /* attention_multiplier */
    SCORES_UNSCALED,
};

/* How an MLP's gate acts on the other half; see layer_math.h. */
enum gating { GATING_SILU, GATING_GELU, GATING_CLAMPED };

/* Where a release has its MTP layers. */
enum mtp_layout {
    MTP_DEEPSEEK,    /* numbered like the others, each with a copy of the embedding and the head */
    MTP_GLM_5,       /* the same, without the copies */
    MTP_ERNIE,       /* dense, under model.mtp_* */
    MTP_STEP,        /* numbered like the others, dense, and with a head of its own */
    MTP_QWEN,        /* under mtp.* */
    MTP_DEEPSEEK_V4, /* under mtp.0, with a linear for the embedding and one for the states */
};

/* What a config does not tell of the published files. Where there are files, they decide. */
struct release {
    enum mtp_layout mtp;
    bool stacks_experts;            /* as expert_layouts.h says */
    const char *const *f32_tensors; /* globs, beside the blocks' vectors; or NULL */
};

/* How a vendor quantizes a family, where that is not dynamic W8A8 in every projection. */
struct vendor_recipe {
    const char *const *floats; /* globs for the linears that stay float; or NULL */
    bool spares_dense_layers;  /* those before the first mixture stay float */
    bool is_static;            /* as far as the model can be */
    bool is_static_with_w4a8;  /* the same, in its recipe for 4-bit experts */
};

struct family {
    const char *model_type;
    const struct block_kind *attention;
    const struct mixture *mixture;     /* NULL for a dense model */
    const struct windowing *windowing; /* or NULL */
    struct rename renames[MAX_RENAMES];

    const struct usual_value *usual; /* or NULL */
    const char *mlp_width_key;       /* NULL for intermediate_size */

    uint64_t head_width; /* 0 for hidden / heads */
    double rotary_share; /* 0 for all of a head */
    double theta;        /* 0 for 10000 */
    double epsilon;      /* 0 for 1e-6 */
    enum qk_norms qk_norms;
    enum score_scale score_scale;
    bool is_interleaved;
    bool must_state_rope; /* transformers' default for it is not plain */
    bool has_output_gate; /* from q_proj, which has twice the rows */
    bool has_value_norm;  /* on each head, with no weight */
    bool has_sinks;       /* a logit for each head, which joins the softmax but has no value */
    bool has_qkv_biases, lacks_output_bias;

    enum gating gating;
    float gate_offset; /* of GATING_CLAMPED */

    float norm_offset;     /* norms multiply by this plus their weight */
    bool has_output_norms; /* after each block too */
    bool has_layer_scalar; /* multiplies the states after each layer */
    bool has_multipliers;  /* Granite's, of the embedding, the blocks' outputs and the logits */
    bool scales_embedding; /* by the root of its width */
    bool caps_logits;
    bool has_hyper_connections;
    bool lacks_head_connection; /* it takes the mean of the streams */
    bool lacks_rope;
    bool has_bare_names; /* embed, layers, norm and head, with nothing in front */

    /* Its tables serve `verify` and `fit`, but the forward pass lacks it. */
    bool is_not_run;

    /* An earlier release could not run it, and so took --method rtn for the default. */
    bool was_only_rounded;

    /* Settings that must be absent, 0 or false, for the forward pass lacks what they turn on. */
    const char *const *unimplemented;

    struct release release;

    /* From msModelSlim's lab_practice, and from llm-compressor's INT8 example or, where it has
     * none for the family, its FP8 example. */
    struct vendor_recipe modelslim, compressor;
};

/* A model that puts towers, for images or sound, in front of a family's text model. That one has
 * its settings in text_config. */
struct multimodal {
    const char *model_type;
    const char *family; /* NULL if text_config names it */
    const char *prefix; /* of the text model's names, as it is published */
    const struct tower *tower;
    const char *const *projectors; /* globs for the linears that write to the residual stream */
    const struct vendor_recipe *modelslim; /* NULL for the family's */
};

/* Ends in a row with no model_type. */
extern const struct family families[];

/* Each gives NULL if there is none. */
const struct family *family_of(json_object *config);
const struct multimodal *multimodal_of(json_object *config);

/* Their names in a model whose text has this prefix. */
const char *embedding_name_for(const struct family *family, const char *prefix,
                               struct arena *arena);
const char *head_name_for(const struct family *family, const char *prefix);

/* `renames` has MAX_RENAMES entries, of which any may be empty. */
const char *own_name(const struct rename *renames, const char *usual);

/* The same, after its parent and a dot. Either name may be empty. */
const char *own_path(const struct rename *renames, const char *parent, const char *usual,
                     struct arena *arena);

/* The linear that some family calls so, or NULL. A name must have the same usage in every kind of
 * block: `verify` and families that requant cannot run have nothing but the name to go by. */
const struct block_part *linear_part_named(const char *leaf);
