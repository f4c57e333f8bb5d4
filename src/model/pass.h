/* One run of a block over some tokens: its threads, its memory, and what it leaves behind. */
#pragma once

#include "src/model/model.h"
#include "src/model/team.h"
#include "src/text/samples.h"

/* Whole samples that are computed together. */
struct batch {
    const struct sample *samples;
    size_t sample_count;
    size_t first, tokens; /* in the sample set's ids, and in the states */
};

/* The values that a linear input had in a run. Each matrix has a row for each token. */
struct activations {
    const struct linear_input *input;
    struct matrix x;

    /* If a norm produces it: what the norm got. */
    struct matrix unnormed;
    double epsilon;

    struct matrix out; /* if its consumer writes to the residual stream: what it wrote */
};

/* Each matrix in the pool starts on a cache line. */
enum { POOL_ALIGNMENT = 16, MAX_POOL_MATRICES = 16, MAX_PASS_INPUTS = 4 };

struct pass {
    struct team team;
    float *pool; /* activations are taken from here, and dropped together */
    size_t pool_size, pool_used;

    const struct architecture *architecture;
    const struct sublayer *sublayer;
    const struct rope *rope; /* of the last sublayer that had one */
    float *rope_table;       /* filled for that */
    struct pick *picks;      /* of a mixture's router, for every token of the samples */
    unsigned experts_ahead;  /* after expert e, these threads expect to run e + this */

    const struct batch *batch;    /* NULL for a routed expert */
    const uint32_t *ids;          /* of all tokens, by their index */
    const uint32_t *tokens;       /* the index of each row's token */
    const float *routing_weights; /* of each row's output, for a routed expert; else NULL */
    struct matrix hidden;         /* their states, as one stream; not for a routed expert */
    struct matrix out;            /* what is to be added to them */

    /* They stay in the pool until the next run. */
    struct activations activations[MAX_PASS_INPUTS];
    size_t activation_count;

    /* Shown the keys and the values that enter a cache that can be quantized; or NULL. */
    void (*observe_cache)(void *observer, const struct pass *pass, struct matrix keys,
                          struct matrix values);

    /* May add noise to the input of a module that is in a group; or NULL. */
    void (*disturb)(void *observer, const struct pass *pass, const struct module *module,
                    struct matrix x, struct matrix transposed);
    void *observer; /* of either */

    bool measures_peak;
    float peak; /* the largest magnitude that a 16-bit server would have to hold; NaN is infinite */
};

/* Empties the pool, and forgets the last run. */
void pass_restart(struct pass *pass);

struct matrix pass_take(struct pass *pass, size_t rows, size_t cols);
void pass_drop(struct pass *pass, struct matrix taken); /* and all that was taken since */

void pass_record(struct pass *pass, struct activations activations);
void pass_note_peak(struct pass *pass, struct matrix values);
