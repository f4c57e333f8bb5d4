/* Manifold-constrained hyper-connections (DeepSeek-V4). A token's state is several residual streams
 * side by side, and it decides for itself how each sublayer reads and writes them:
 *
 *     pre, post, mix = f(fn · norm(streams))            [n], [n] and [n, n]
 *     out = block(norm(Σ pre[i] * streams[i]))
 *     streams[j] = Σ mix[i][j] * streams[i] + post[j] * out
 *
 * These factors are the same for all channels. So the streams can share one rotation, if each
 * stream's columns of `fn` take it too. */
#pragma once

#include "src/model/pass.h"
#include "src/model/states.h"

/* What a worker's scratch must hold; 0 for a model with one stream. */
size_t hyper_scratch_values(const struct architecture *architecture);

/* Its `fn`: [factors, streams * hidden]. */
const struct tensor *hyper_projection(const struct block *connection);

/* Both are for as many tokens from `first` on as the matrix, [tokens, hidden], has rows.
 * `energies` may be NULL. It gets the mean square of each token's streams, divided by that of its
 * `post`: the size of the state, as the block's output meets it. */
int hyper_read(struct pass *pass, const struct block *connection, const struct states *states,
               size_t first, struct matrix hidden, float *energies, struct error *err);
int hyper_write(struct pass *pass, const struct block *connection, struct states *states,
                size_t first, struct matrix out, struct error *err);
