/* The job behind `eval`. */
#pragma once

#include "src/eval/evaluate.h"
#include "src/job/resources.h"

struct evaluate_request {
    const char *const *paths; /* the first is the reference */
    size_t count;
    struct text_request text;
};

struct block_error {
    const char *name;
    double error;
};

struct model_result {
    double perplexity, kl, top1;
    struct block_error *blocks; /* the worst first; none if they cannot be compared */
    size_t block_count;
};

/* Starts zeroed. Free its arena even after a failure. */
struct evaluate_result {
    struct arena arena;
    uint64_t samples, tokens;
    struct model_result *models;
};

int evaluate_models(const struct evaluate_request *request, const struct resources *resources,
                    struct evaluate_result *result, struct error *err);
