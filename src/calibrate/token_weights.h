/* How much each token's squared error at a linear input matters to the model's output. */
#pragma once

#include "quant/sensitivity.h"
#include "src/model/forward.h"

/* Of one input. Set `sink_weight`, and zero the rest. */
struct token_weigher {
    float sink_weight; /* how many usual tokens one sink token counts for, at the same error */
    double logarithms; /* of the other tokens' weights so far */
    size_t count;
};

/* `sensitivities` has one for each of the model's groups. */
float sink_weight_at(const struct linear_input *input, const struct sensitivity *sensitivities,
                     const struct sample_set *samples, bool has_feedback);

/* One for each row of the activations; the caller frees them. `energies` and `is_sink` are indexed
 * by token. */
float *weigh_tokens(struct token_weigher *weigher, const struct pass *pass,
                    const struct activations *activations, const float *energies,
                    const bool *is_sink);

/* Those weights are relative to each token's state, which keeps a huge sink token from deciding the
 * candidates for smoothing. Its error counts in full, though, since a late layer cancels that
 * state.
 */
void weigh_sinks_in_full(const struct token_weigher *weigher, const struct pass *pass,
                         const bool *is_sink, float *weights, size_t rows);
