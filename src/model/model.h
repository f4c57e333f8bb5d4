/* A checkpoint bound to its architecture: which tensor plays which part. Holds no weights. */
#pragma once

#include "src/model/architecture.h"
#include "src/source/activations.h"

struct norm {
    const struct tensor *weight, *bias; /* most have no bias */
};

struct linear {
    const struct layer *layer;
    const struct tensor *bias; /* or NULL */
    const struct input_rounding *rounding;
    const struct linear *next; /* of a routed expert: the same one in the expert that runs next */
};

/* Which channel of a place a row of its producer makes. Rows come in groups of `period`, whose
 * first `skip` feed something else; the rest make consecutive channels, from group * stride on. */
struct channel_map {
    uint64_t period, skip, stride;
};

/* What a place's input is part of. Each but the first can be given another basis. */
enum space { SPACE_FIXED, SPACE_STREAM, SPACE_VALUES, SPACE_QUERY_LATENT, SPACE_COUNT };

static inline bool makes_channel(struct channel_map map, uint64_t row)
{
    return row % map.period >= map.skip;
}

static inline uint64_t channel_of(struct channel_map map, uint64_t row)
{
    return row / map.period * map.stride + row % map.period - map.skip;
}

/* An input that linears share, and whose channels can be rescaled without changing the model:
 * divide the producer's rows, and multiply the columns of every consumer. */
struct place {
    const char *name; /* its first consumer's */
    uint64_t width;
    enum space space;
    const struct norm *norm; /* the producer, unless that is `linear` */
    const struct linear *linear;
    struct channel_map map;
    const struct linear **consumers;
    size_t consumer_count;
    const struct mlp *mlp; /* if it is the inside of one */
    bool is_routed;        /* it is an expert's, so only some tokens reach it */
    bool feeds_late_mlp;   /* in the last tenth of the layers */
};

/* Latent attention has no k or v. It makes both by `kv_b`, from a latent that `kv_a` makes, and
 * `q` may take a latent from `q_a`. The norms are then those of the latents, not of the heads. */
struct attention {
    struct linear q, k, v, o;
    struct linear q_a, kv_a, kv_b;
    struct norm q_norm, k_norm;
    const struct place *q_latent; /* or NULL */
    uint64_t window;
    const struct place *mixed; /* o's input */
};

struct mlp {
    struct linear gate, up, down;
    const struct place *inner; /* down's input */
};

struct experts {
    struct linear router;
    const struct tensor *router_bias; /* or NULL */
    struct mlp *routed;
};

enum block_kind { BLOCK_ATTENTION, BLOCK_MLP, BLOCK_EXPERTS };

/* Half of a layer: it norms the hidden state, and adds its output to it. */
struct block {
    const char *name;
    enum block_kind kind;
    struct norm norm;
    const struct place *input;
    struct attention attention;
    struct mlp mlp; /* beside experts, the shared ones; with no `inner` if there are none */
    struct experts experts;
};

struct model {
    struct arena arena;
    const struct checkpoint *checkpoint;
    struct architecture architecture;
    struct layer_set layers;
    struct input_rounding *roundings; /* one for each layer; float unless simulated */
    struct linear embedding;
    struct block *blocks;
    size_t block_count;
    struct norm final_norm;
    struct linear head;
    ARRAY(const struct place *) places;
    const struct tensor *unbound; /* the first that has no part in all this, or NULL */
};

/* Checks that every tensor of every layer is there, has its shape, and is understood. The
 * checkpoint must outlive the model. NULL on failure. */
struct model *model_open(const struct checkpoint *checkpoint, struct error *err);
void model_close(struct model *model);

/* The same checks, but only of the tensors that the config calls for. Other families pass. */
int model_check(const struct checkpoint *checkpoint, struct error *err);

/* From now on, the inputs of quantized layers are rounded as a server would round them. */
int model_simulate(struct model *model, struct error *err);

/* The weights that one token is multiplied by, the head's aside. */
uint64_t model_active_parameters(const struct model *model);
