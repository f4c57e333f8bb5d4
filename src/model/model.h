/* A checkpoint bound to its architecture: which tensor plays which part. Holds no weights. */
#pragma once

#include "src/model/architecture.h"
#include "src/model/cache_rounding.h"
#include "src/model/input_rounding.h"

/* A part of a block, with its tensors. It has no weight if the model lacks that part. */
struct module {
    const struct block_part *part; /* NULL outside a block */
    const struct tensor *weight, *bias;
    const struct linear_input *output; /* that it is the producer of, or NULL */

    float offset; /* of a norm, which multiplies by this plus its weight */

    /* Of a linear only. */
    const struct linear *linear;
    const struct linear_input *input; /* NULL if no server rounds it */
    const struct input_rounding *rounding;
    const struct module *next; /* of a routed expert: the same one in the next expert */
    size_t group;              /* 1 + its index among the model's; 0 if it is in none */
};

/* An input that linears share, and whose channels can be rescaled without changing the model:
 * divide the producer's rows, and multiply the columns of every consumer. */
struct linear_input {
    const char *name; /* its first consumer's */
    size_t index;     /* among the model's */
    uint64_t width;
    enum space space;
    const struct module *producer; /* a norm or a linear; NULL if no channel can be rescaled */
    struct channel_map map;
    const struct module **consumers;
    size_t consumer_count;
    bool is_routed; /* it is an expert's, so only some tokens reach it */
};

static inline bool is_normed(const struct linear_input *input)
{
    return input->producer && !input->producer->linear;
}

struct block {
    const struct block_kind *kind; /* NULL if there is no such block */
    struct module *modules;        /* one for each of the kind's parts */
};

struct sublayer {
    const char *name;
    uint64_t window;
    const struct rope *rope; /* or NULL */
    struct module norm;
    struct block block;
    struct module output_norm, routed_norm, scalar; /* see struct sublayer_layout */
    struct block connection;                        /* see hyper_connections.h */

    struct cache_rounding cache; /* float unless simulated */

    /* Of a mixture. They read the norm's output, as the block does. */
    struct block shared_expert, *experts;
    size_t expert_count;

    size_t last_group; /* of its modules */
};

/* The linear that makes the keys of a cache that can be quantized; NULL if there is none. */
static inline const struct linear *cache_keys_of(const struct sublayer *sublayer)
{
    int part = sublayer->block.kind->cached_keys;

    return part ? sublayer->block.modules[part].linear : NULL;
}

static inline const struct module *cache_values_of(const struct sublayer *sublayer)
{
    return &sublayer->block.modules[sublayer->block.kind->cached_values];
}

/* What an MTP layer has around its two sublayers. It predicts the token after the next:
 *
 *     states = joiner([embedding_norm(next token's embedding), hidden_norm(the model's states)])
 *     logits = the model's head(final_norm(layer(states))) */
struct mtp {
    struct module embedding_norm, hidden_norm, joiner;
    struct module final_norm;      /* with no weight if the model's own serves */
    struct module embedding, head; /* copies of the model's, which a release may leave out */
};

struct model {
    struct arena arena;
    const struct checkpoint *checkpoint;
    struct architecture architecture;
    const char *prefix; /* of the names of its layers: "model." in most */
    const char *head_name;
    struct linear_set linears;
    struct input_rounding *roundings; /* one for each linear; float unless simulated */
    struct module embedding;
    struct sublayer *sublayers;
    size_t sublayer_count;        /* an MTP layer's two follow these */
    const struct mtp *mtp;        /* NULL unless there is one that calibration runs */
    struct block head_connection; /* joins several streams for the final norm */
    struct module final_norm;
    struct module head;              /* with no weight if the model predicts no tokens */
    struct module score;             /* a classifier's */
    ARRAY(struct module) projectors; /* from towers to the residual stream; they are not run */
    bool gives_states;               /* whether more than the head reads the final norm's output */
    ARRAY(const struct linear_input *) inputs; /* in the order of the statistics file */
    size_t inputs_before_mtp;
    ARRAY(const char *) groups;   /* their names; see groups.h */
    const struct tensor *unbound; /* the first that has no part in all this, or NULL */
    struct name_list strays;      /* those of them that lie in a layer; none in an open model */
    const struct tensor *surplus; /* the first in a layer too many, or NULL */
};

static inline size_t calibrated_sublayers(const struct model *model)
{
    return model->sublayer_count + (model->mtp ? SUBLAYERS_PER_LAYER : 0);
}

/* Checks that every tensor of every layer is there, has its shape, and is understood. The
 * checkpoint must outlive the model. NULL on failure. */
struct model *model_open(const struct checkpoint *checkpoint, struct error *err);
void model_close(struct model *model);

/* From now on the MTP layer, if any, is like any tensor that is not run. */
void model_drop_mtp(struct model *model);

/* Refuses layers after the config's last, MTP layers aside. A model runs without them. */
int model_check_depth(const struct model *model, struct error *err);

/* False for an unknown family, and for a config that leaves a size to transformers' default. */
bool model_can_be_checked(const struct checkpoint *checkpoint);

/* The checks of model_open() and model_check_depth(), for a model that need not be one that we can
 * run. One that cannot be checked passes. If the only finding is a tensor in a layer that is not
 * understood, err->is_unsupported is set: the model may well be sound. */
int model_check(const struct checkpoint *checkpoint, struct error *err);

/* Refuses samples of this many tokens, if the forward pass would get them wrong. */
int model_check_length(const struct model *model, size_t tokens, struct error *err);

/* From now on, the inputs of quantized linears and the cache are rounded as a server would round
 * them. */
int model_simulate(struct model *model, struct error *err);

/* The weights that one token is multiplied by, the head's aside. */
uint64_t model_active_parameters(const struct model *model);

uint64_t model_widest_input(const struct model *model);
