#include "quant/delta_rule.h"

#include <string.h>

#include "quant/vectorize.h"

/* The columns of the state are independent, so the sums of this many can stay in registers. */
enum { STRIP = 64 };

/* Two passes over the state: one recalls the key's value, and one updates and answers the query. */
static inline __attribute__((always_inline)) void step_columns(struct matrix state,
                                                               const struct delta_token *token,
                                                               size_t first, size_t count,
                                                               float *out)
{
    float correction[STRIP], answer[STRIP] = { 0 }, decay = token->decay;

    memcpy(correction, token->value + first, count * sizeof *correction);
    for (size_t i = 0; i < state.rows; i++) {
        const float *row = row_of(state, i) + first;
        float factor = decay * token->key[i];
        for (size_t j = 0; j < count; j++)
            correction[j] -= factor * row[j];
    }
    for (size_t i = 0; i < state.rows; i++) {
        float *row = row_of(state, i) + first;
        float factor = token->strength * token->key[i], query = token->query[i];
        for (size_t j = 0; j < count; j++) {
            row[j] = decay * row[j] + factor * correction[j];
            answer[j] += query * row[j];
        }
    }
    memcpy(out + first, answer, count * sizeof *out);
}

VECTORIZED void delta_rule_step(struct matrix state, struct delta_token token, float *out)
{
    size_t first = 0;

    for (; first + STRIP <= state.cols; first += STRIP)
        step_columns(state, &token, first, STRIP, out);
    if (first < state.cols)
        step_columns(state, &token, first, state.cols - first, out);
}
