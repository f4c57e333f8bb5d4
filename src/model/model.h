/* A checkpoint bound to its architecture: which tensor plays which part. Holds no weights. */
#pragma once

#include "src/model/activations.h"
#include "src/model/architecture.h"

struct norm {
    const struct tensor *weight, *bias; /* most have no bias */
};

struct module {
    const struct linear *linear;
    const struct tensor *bias; /* or NULL */
    const struct input_rounding *rounding;
    const struct module *next; /* of a routed expert: the same one in the expert that runs next */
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
    const struct module *module;
    struct channel_map map;
    const struct module **consumers;
    size_t consumer_count;
    const struct mlp *mlp; /* if it is the inside of one */
    bool is_routed;        /* it is an expert's, so only some tokens reach it */
    bool feeds_late_mlp;   /* in the last tenth of the layers */
};

/* Latent attention has no k or v. It makes both by `kv_b`, from a latent that `kv_a` makes, and
 * `q` may take a latent from `q_a`. The norms are then those of the latents, not of the heads. */
struct attention {
    struct module q, k, v, o;
    struct module q_a, kv_a, kv_b;
    struct norm q_norm, k_norm;
    const struct place *q_latent; /* or NULL */
    uint64_t window;
    const struct place *mixed; /* o's input */
};

struct mlp {
    struct module gate, up, down;
    const struct place *inner; /* down's input */
};

struct experts {
    struct module router;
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
    const char *prefix; /* of the names of its layers: "model." in most */
    struct linear_set linears;
    struct input_rounding *roundings; /* one for each layer; float unless simulated */
    struct module embedding;
    struct block *blocks;
    size_t block_count;
    struct norm final_norm;
    struct module head;  /* with no layer if the model predicts no tokens */
    struct module score; /* a classifier's; it is checked, but not run */
    bool gives_states;   /* whether more than the head reads the final norm's output */
    ARRAY(const struct place *) places;
    const struct tensor *unbound; /* the first that has no part in all this, or NULL */
    struct name_list strays;      /* those of them that lie in a layer; none in an open model */
    const struct tensor *surplus; /* the first in a layer too many, or NULL */
};

/* Checks that every tensor of every layer is there, has its shape, and is understood. The
 * checkpoint must outlive the model. NULL on failure. */
struct model *model_open(const struct checkpoint *checkpoint, struct error *err);
void model_close(struct model *model);

/* Refuses layers after the config's last, prediction layers aside. A model runs without them. */
int model_check_depth(const struct model *model, struct error *err);

/* False for an unknown family, and for a config that leaves a size to transformers' default. */
bool model_can_be_checked(const struct checkpoint *checkpoint);

/* The checks of model_open() and model_check_depth(), for a model that need not be one that we can
 * run. One that cannot be checked passes. If the only finding is a tensor in a layer that is not
 * understood, err->is_unsupported is set: the model may well be sound. */
int model_check(const struct checkpoint *checkpoint, struct error *err);

/* From now on, the inputs of quantized layers are rounded as a server would round them. */
int model_simulate(struct model *model, struct error *err);

/* The weights that one token is multiplied by, the head's aside. */
uint64_t model_active_parameters(const struct model *model);
