/* Figures for each channel of a stream of tokens. */
#pragma once

#include "quant/matrix.h"

/* Each is as wide as the tokens, and starts zeroed. */
struct channel_figures {
    float *low, *high;
    float *fourth_powers; /* the sum of weight * x^4 / mean(x^2) */
};

/* A token's weight says how much its squared error matters. Returns
 * false if a value is not finite. `scratch` has a value for each row of x. */
bool channels_add(struct channel_figures figures, struct matrix x, const float *weights,
                  float *scratch, unsigned threads);

/* The Euclidean length of each column. */
void column_norms(float *out, struct matrix x, unsigned threads);
