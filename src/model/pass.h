/* One run of a block over some tokens: its threads, its memory, and what it leaves behind. */
#pragma once

#include <stdatomic.h>

#include "quant/gemm.h"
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

/* To be added to some rows of an input. Freeing the noise's values frees the rows too. */
struct disturbance {
    struct matrix noise;
    const uint32_t *rows; /* rising */
};

struct pass {
    struct team team;
    struct gemm gemm; /* for linears */
    float *pool;      /* activations are taken from here, and dropped together */
    size_t pool_size, pool_used;

    const struct architecture *architecture;
    const struct sublayer *sublayer;
    const struct rope *rope; /* of the last sublayer that had one */
    float *rope_table;       /* filled for that */
    struct pick *picks;      /* of a mixture's router, for every token of the samples */
    unsigned experts_ahead;  /* after expert e, these threads expect to run e + this */

    const struct batch *batch;    /* NULL for a routed expert */
    size_t expert;                /* for a routed expert: its number */
    bool is_in_wave;              /* and whether its output waits for those of others */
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
    struct disturbance (*disturb)(void *observer, const struct pass *pass,
                                  const struct module *module, struct matrix x);
    void *observer; /* of either */

    bool measures_peak;
    _Atomic float peak; /* the most that a 16-bit server would have to hold; NaN is infinite */
};

/* Empties the pool, and forgets the last run. */
void pass_restart(struct pass *pass);

struct matrix pass_take(struct pass *pass, size_t rows, size_t cols);
void pass_drop(struct pass *pass, struct matrix taken); /* and all that was taken since */

void pass_record(struct pass *pass, struct activations activations);
void pass_note_peak(struct pass *pass, struct matrix values);
void pass_note_row_peak(struct pass *pass, const float *row, size_t width);
void pass_raise_peak(struct pass *pass, float magnitude);

/* A small step that treats each row of `out` alike. Its task says what the rest means. */
struct row_job {
    struct matrix out, in;
    size_t width; /* of a head */
    const struct pass *pass;
};

/* The task's context is the job, with the pass filled in. */
void pass_for_rows(const struct pass *pass, parallel_task *task, struct row_job job);
