/* Runs a model a block at a time over all samples, so that only hidden states persist. */
#pragma once

#include "src/model/products.h"
#include "src/model/states.h"
#include "src/text/samples.h"

/* Whole samples that are computed together. */
struct batch {
    const struct sample *samples;
    size_t sample_count;
    size_t first, tokens; /* in the sample set's ids, and in the states */
};

/* More of a place's input. */
struct sighting {
    const struct place *place;
    struct matrix x;        /* the observer may overwrite it, if it is bare or has `out` */
    const uint32_t *tokens; /* the index of each row's token */
    struct matrix out;      /* what the consumer adds to the stream, if it does so itself */
};

/* Sees what flows through a block. */
struct observer {
    /* Whether it wants a normed place's input bare: without the norm's weight. */
    bool (*wants_bare)(struct observer *self, const struct place *place);
    void (*see)(struct observer *self, const struct sighting *sighting);
    /* There will be no more for that place. */
    int (*finish)(struct observer *self, const struct place *place, struct error *err);
    /* Some other activations, which a 16-bit server would have to hold as well. */
    void (*see_output)(struct observer *self, struct matrix values);
};

struct forward {
    struct team team;
    const struct sample_set *samples;
    ARRAY(struct batch) batches;
    size_t longest_sample, batch_tokens; /* the most in any */
    uint32_t *tokens;                    /* 0, 1, 2... */
    struct observer *observer;           /* or NULL */
    float *energies; /* the mean square of each token's state, before the block */

    /* A batch's activations are taken from here, and dropped together. */
    float *pool;
    size_t pool_size, pool_used;
    float *turns; /* the RoPE table of the model being run */
    const struct model *turns_model;

    /* While a mixture of experts runs: each token's input to it, and its experts. */
    struct states normed;
    struct pick *picks;
    const char *spill_folder; /* or NULL */
};

/* What a job that runs models takes. */
struct run_cost {
    uint64_t fixed_bytes, worker_bytes;
    uint64_t state_bytes; /* which may spill */
    double operations;    /* floating-point, nearly all in matrix products */
};

/* What running needs of memory; take the larger of each for several models. */
struct forward_size {
    size_t pool_values, scratch_values, turn_values;
    size_t routing_bytes, normed_bytes; /* the second spills with the states */
};

struct forward_size forward_size_of(const struct model *model, const struct sample_set *samples);
uint64_t forward_fixed_bytes(struct forward_size size);

struct forward forward_make(struct forward_size size, const struct sample_set *samples,
                            unsigned workers, const struct kernels *kernels);
void forward_free(struct forward *forward);

int forward_embed(struct forward *forward, const struct model *model, struct states *states,
                  struct error *err);

/* Adds the block's output to the states of the given batches, which start at the first token. */
int forward_block(struct forward *forward, const struct model *model, const struct block *block,
                  const struct batch *batches, size_t count, struct states *states,
                  struct error *err);

/* The logits of as many tokens from `first` on as `logits` has rows: at most a batch. */
int forward_logits(struct forward *forward, const struct model *model, const struct states *states,
                   size_t first, struct matrix logits, struct error *err);

/* For the blocks: room in the pool, and calls to the observer if there is one. */
struct matrix forward_take(struct forward *forward, size_t rows, size_t cols);
void forward_drop(struct forward *forward, struct matrix taken); /* and all taken since */
int forward_project(struct forward *forward, struct matrix x, const struct projection *projections,
                    size_t count, struct error *err);
int forward_norm(struct forward *forward, const struct place *place, double epsilon,
                 struct matrix x, struct matrix out, const uint32_t *tokens, struct error *err);
int forward_project_out(struct forward *forward, const struct sighting *input, struct error *err);
void forward_see_output(struct forward *forward, struct matrix values);
int forward_finish(struct forward *forward, const struct place *place, struct error *err);
