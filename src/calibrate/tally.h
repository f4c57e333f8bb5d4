/* What is kept of a place's input while the samples pass: figures for each channel, and a few
 * whole tokens. */
#pragma once

#include "quant/smoothing.h"
#include "src/model/model.h"

/* The most tokens kept that began a sequence, and others. */
enum { KEPT_LEADERS = 64, KEPT_OTHERS = 256, KEPT_TOKENS = KEPT_LEADERS + KEPT_OTHERS };

struct tally {
    const struct place *place; /* NULL when not in use */
    float *values;             /* tally_values() of them; owned */
    size_t leaders, others;    /* seen */
    bool is_finite;
};

size_t tally_values(size_t width);
struct tally tally_start(const struct place *place);

/* `is_leader` is indexed by the entries of `tokens`. */
void tally_add(struct tally *tally, struct matrix x, const float *weights, const uint32_t *tokens,
               const bool *is_leader, unsigned threads);

/* Fills in the inputs and channel figures of `problem`. They live until tally_end(). */
void tally_conclude(struct tally *tally, struct smoothing_problem *problem);
void tally_end(struct tally *tally);
