/* Runs a model a sublayer at a time over all samples, so that only hidden states persist.
 *
 * forward_sublayer() does a whole one. Calibration takes the same steps itself, since it looks at
 * the activations between running a block and adding its output. */
#pragma once

#include "src/model/expert_queue.h"
#include "src/model/pass.h"
#include "src/model/states.h"

/* What a job that runs models takes. */
struct run_cost {
    uint64_t fixed_bytes, worker_bytes;
    uint64_t state_bytes;  /* which may spill */
    double operations;     /* floating-point, nearly all in matrix products */
    double f32_operations; /* more of them, whatever the precision */
    double values;         /* that are read or written outside of those */
};

/* The buffers that running needs. Both the budget and forward_make() go by this. */
struct forward_size {
    size_t batch_tokens; /* the most in a batch of several samples */
    size_t pool_values, scratch_values, rope_values;
    size_t shared_values;      /* the part of the pool that all threads work on */
    size_t expert_pool_values; /* for one routed expert */
    unsigned lanes;            /* the routed experts that run at once, if that is several */
    size_t wave_values;        /* for their outputs */
};

struct forward {
    struct pass pass; /* with the whole team and the whole pool */
    const struct sample_set *samples;
    ARRAY(struct batch) batches;
    size_t longest_sample, batch_tokens; /* the most in any */
    uint32_t *tokens;                    /* 0, 1, 2... */
    float *energies;          /* the mean square of each token's state, before the sublayer */
    const char *spill_folder; /* or NULL */
    unsigned lanes;
    float *wave_outputs;
    size_t wave_values;

    /* From forward_begin() to forward_end(). */
    struct states *states;
    size_t token_count;
    struct states normed; /* each token's input to the experts of a mixture */
    struct expert_queue queue;
    struct matrix wave_rows; /* the outputs of the running experts */
    size_t wave_start;       /* the queue's entry that has the first of those */

    /* Where the routed experts' sum must be whole before it is added: that sum, and the block's own
     * output. */
    struct states routed, held;
};

/* Refuses samples that the model cannot be run on. */
int forward_check_samples(const struct model *model, const struct sample_set *samples,
                          struct error *err);

struct forward_size forward_size_of(const struct model *model, const struct sample_set *samples);

/* What those buffers take; and what so many tokens add, their states included. */
struct run_cost forward_cost(struct forward_size size);
struct run_cost forward_token_cost(const struct model *model, size_t tokens);

/* Its products are F32 until pass.gemm is changed. */
struct forward forward_make(struct forward_size size, const struct sample_set *samples,
                            unsigned workers, const struct kernels *kernels);
void forward_free(struct forward *forward);

/* For other samples, in batches of up to so many tokens. Neither may be longer than at first. */
void forward_set_samples(struct forward *forward, const struct sample_set *samples,
                         size_t batch_tokens);

/* For all tokens of the samples. Close the states even after a failure. */
int forward_open_states(const struct forward *forward, struct states *states, size_t width,
                        struct error *err);

/* Room for the states of a batch, while the pool is idle. */
static inline struct matrix forward_spare_rows(const struct forward *forward,
                                               const struct states *states)
{
    return matrix_of(forward->pass.pool, forward->batch_tokens, states->width);
}

int forward_embed(struct forward *forward, const struct model *model, struct states *states,
                  struct error *err);

/* Adds the sublayer's output to the states of the given batches, which start at the first token. */
int forward_sublayer(struct forward *forward, const struct model *model,
                     const struct sublayer *sublayer, const struct batch *batches, size_t count,
                     struct states *states, struct error *err);

/* What the head reads, for as many tokens from `first` on as `out` has rows. */
int forward_final_states(struct forward *forward, const struct model *model,
                         const struct states *states, size_t first, struct matrix out,
                         struct error *err);

/* The logits of as many tokens from `first` on as `logits` has rows: at most a batch. */
int forward_logits(struct forward *forward, const struct model *model, const struct states *states,
                   size_t first, struct matrix logits, struct error *err);

/* The steps of a sublayer, for the first `tokens` states. End it even after a failure. */
int forward_begin(struct forward *forward, const struct model *model,
                  const struct sublayer *sublayer, struct states *states, size_t tokens,
                  struct error *err);
void forward_end(struct forward *forward);

/* Runs the norm and the block, in forward->pass. */
int forward_run_batch(struct forward *forward, const struct batch *batch, struct error *err);

/* Adds a run's output to the states. Every run must be followed by this. */
int forward_add_output(struct forward *forward, struct pass *pass, struct error *err);

/* After all batches: calls `task` for each routed expert, perhaps several at once, and each with a
 * pass of its own. The task runs and adds the expert's batches, in order. */
typedef int expert_task(void *context, struct pass *pass, size_t expert, struct error *err);
int forward_each_expert(struct forward *forward, expert_task *task, void *context,
                        struct error *err);
size_t forward_expert_batches(const struct forward *forward, size_t expert);
int forward_run_expert(struct forward *forward, struct pass *pass, size_t expert, size_t batch,
                       struct error *err);

/* `outputs` has a row for each entry of the queue from `first` on. */
int forward_add_expert_outputs(struct forward *forward, size_t first, struct matrix outputs,
                               struct error *err);
