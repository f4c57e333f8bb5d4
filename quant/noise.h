/* The noise that a probe adds to a linear's input, and the errors that rounding would make there.
 */
#pragma once

#include <stdint.h>

#include "quant/matrix.h"
#include "quant/rotation.h"
#include "quant/sensitivity.h"

/* The noise's RMS, over that of the input. */
#define NOISE_LEVEL 0.1f

/* The rows of a linear's input that are to get noise. */
struct noise_request {
    struct matrix x; /* is replaced by the noise */
    const uint8_t *kinds;
    bool is_rotated;   /* before it is rounded */
    bool has_feedback; /* the weights are rounded by GPTQ, which cancels their mean error */
    bool is_routed;    /* the linear is a routed expert's */
    const struct rotation *rotation; /* any, as wide as x */
    unsigned threads;
    float *scratch; /* noise_scratch() values */
};

size_t noise_scratch(size_t rows, size_t width);

/* Sums over rows, for each kind of token. */
struct noise_tally {
    struct rounding_errors plain[TOKEN_KINDS], smoothed[TOKEN_KINDS];
    double
        noise[TOKEN_KINDS]; /* squared, over the usual: more than 1 only for a routed sink token */
};

struct noise_tally make_noise(const struct noise_request *request);
void noise_tally_add(struct noise_tally *sum, const struct noise_tally *more);
