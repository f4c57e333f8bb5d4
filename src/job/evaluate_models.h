/* The job behind `eval`: runs models over the same samples, and compares each with the first. */
#pragma once

#include "src/job/pooled_outputs.h"
#include "src/job/resources.h"
#include "src/text/samples.h"

enum { EVALUATION_SAMPLES = 8 }; /* by default */

struct evaluate_request {
    const char *const *paths; /* the first is the reference */
    size_t count;
    struct text_request text;
    bool needs_kl;              /* so a model that predicts no tokens is refused */
    bool has_planned_downloads; /* as a step of another job */
    bool is_dry_run;            /* makes every check, and gives no figures */
};

struct block_error {
    const char *name;
    double error;
};

struct model_result {
    double perplexity;
    double kl;   /* mean nats per token, from the first model */
    double top1; /* the share of tokens after which both models favour the same next one */
    struct pooled_error pooled;
    struct block_error *blocks; /* the worst first; none if they cannot be compared */
    size_t block_count;
};

/* Starts zeroed. Free its arena even after a failure. */
struct evaluate_result {
    struct arena arena;
    uint64_t samples, tokens;
    bool predicts_tokens;      /* if not, perplexity, kl and top1 are NaN */
    enum pooled_output pooled; /* what else was compared */
    struct model_result *models;
};

int evaluate_models(const struct evaluate_request *request, const struct resources *resources,
                    struct evaluate_result *result, struct error *err);
