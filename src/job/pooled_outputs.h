/* The part of `eval` that compares embedding models' vectors, and classifiers' scores. */
#pragma once

#include "formats/pooling.h"
#include "src/model/forward.h"

/* From the first model's. Of the two kinds, only that of the pooling is measured. */
struct pooled_error {
    double cosine, least_cosine; /* between vectors: the mean, and the worst sample's */
    double score_error;          /* the RMS difference of the scores, which are logits */
};

/* What is compared, with `first` as the reference; OUTPUT_NONE for a model that only generates. */
int pooled_outputs_choose(struct pooling *pooling, const struct model *first,
                          struct reporter *reporter, struct error *err);

/* Refuses a model that cannot give the same outputs as the first. */
int pooled_outputs_check(const struct pooling *pooling, const struct model *first,
                         const struct model *model, struct error *err);

/* The memory that a comparison takes. */
uint64_t pooled_outputs_bytes(const struct pooling *pooling, const struct model *first);

/* A model, and the states after its last layer. */
struct finished_run {
    const struct model *model;
    const struct states *states;
};

int pooled_outputs_compare(const struct pooling *pooling, struct forward *forward,
                           const struct kernels *kernels, const struct finished_run runs[2],
                           struct pooled_error *result, struct error *err);
