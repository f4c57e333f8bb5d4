/* Runs models side by side over the same samples, and compares each with the first. */
#pragma once

#include "src/model/forward.h"

struct score {
    double perplexity;
    double kl;   /* mean nats per token, from the first model */
    double top1; /* the share of tokens after which both models favour the same next one */

    /* For each block: the RMS error of its output, relative, when it gets the first model's input.
     * The caller's array; set to NULL if the hidden states of the two cannot be compared. */
    double *block_errors;
};

struct evaluation {
    struct model *const *models;
    size_t count;
    const struct sample_set *samples;
    const char *spill_folder; /* NULL keeps the hidden states in memory */
    unsigned workers;
    const struct kernels *kernels;
    struct reporter *reporter;
};

struct run_cost evaluation_cost_of(const struct evaluation *evaluation);
int evaluation_run(const struct evaluation *evaluation, struct score *scores, struct error *err);
