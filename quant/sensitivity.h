/* How far rounding in some linears moves the model's output. For small errors that is additive:
 *
 *     KL = sum over kinds of token of (gain * squared error)
 *
 * The gains are measured, by adding noise to the linears' input and running the rest of the model.
 * The errors of each scheme are estimated from that input. Weights that are wrong by a share e of
 * their RMS do to the output what an input does that is wrong by the same share. */
#pragma once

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
