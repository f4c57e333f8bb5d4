/* How far rounding in some linears moves the model's output. For small errors that is additive:
 *
 *     KL = sum over kinds of token of (gain * squared error)
 *
 * The gains are measured, by adding noise to the linears' input and running the rest of the model.
 * The errors of each scheme are estimated from that input. Weights that are wrong by a share e of
 * their RMS do to the output what an input does that is wrong by the same share. */
#pragma once

#include <stdint.h>

#include "quant/matrix.h"
#include "quant/rotation.h"
#include "quant/scheme.h"

enum token_kind { TEXT_TOKEN, SINK_TOKEN, TOKEN_KINDS };

/* Mean squared errors. A text token's are relative to its own input, and a sink token's to that of
 * a usual text token. In routed experts, a sink token's are relative to its own if that is more. */
struct rounding_errors {
    float weights; /* if they were wrong by all of their RMS */
    float dynamic_inputs, static_inputs;
};

struct sensitivity {
    float gains[TOKEN_KINDS]; /* on the predictions after text tokens */
    float own_gain;           /* of a sink token, on the prediction after it */
    struct rounding_errors plain[TOKEN_KINDS], smoothed[TOKEN_KINDS];
};

enum { SENSITIVITY_VALUES = sizeof(struct sensitivity) / sizeof(float) };

_Static_assert(SENSITIVITY_VALUES == 15, "a sensitivity is stored as it lies in memory");

/* The KL, in nats a token, that each side's rounding adds. */
struct effect {
    double of_weights, of_inputs;
};

struct effect effect_of(const struct sensitivity *sensitivity, const struct scheme *scheme,
                        bool is_smoothed);

/* The whole gain of sink tokens, if their own predictions count `own_weight` times. */
double sink_gain(const struct sensitivity *sensitivity, double own_weight);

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
    float *scratch;                  /* noise_scratch() values */
};

size_t noise_scratch(size_t rows, size_t width);

/* Adds each row's errors to those of `sums`, and to `noise` its squared noise over the usual: 1, or
 * more for a sink token in a routed expert. */
void make_noise(const struct noise_request *request, struct sensitivity *sums,
                double noise[TOKEN_KINDS]);
