#include "quant/delta_rule.h"

#include <string.h>

#include "quant/vectorize.h"

/* Two passes over the state: one recalls the key's value, and one updates and answers the query. */
VECTORIZED void delta_rule_step(struct matrix state, struct delta_token token, float *out)
{
    float *correction = token.value;

    for (size_t i = 0; i < state.rows; i++) {
        const float *row = state.values + i * state.stride;
        float factor = token.decay * token.key[i];
#pragma omp simd
        for (size_t j = 0; j < state.cols; j++)
            correction[j] -= factor * row[j];
    }
    memset(out, 0, state.cols * sizeof *out);
    for (size_t i = 0; i < state.rows; i++) {
        float *row = state.values + i * state.stride;
        float factor = token.strength * token.key[i], query = token.query[i];
#pragma omp simd
        for (size_t j = 0; j < state.cols; j++) {
            row[j] = token.decay * row[j] + factor * correction[j];
            out[j] += query * row[j];
        }
    }
}
