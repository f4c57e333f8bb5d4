/* The kinds of block. Each turns a batch's normed input `x` into `out`. */
#pragma once

#include "src/model/forward.h"

/* Queries attended at a time. */
enum { QUERY_TILE = 128 };

/* How many values of the pool the block takes for each token. */
size_t attention_pool_width(const struct architecture *architecture);

int run_attention(struct forward *forward, const struct model *model, const struct block *block,
                  const struct batch *batch, struct matrix x, struct matrix out, struct error *err);

/* `tokens` has the index of each row's token. */
int run_mlp(struct forward *forward, const struct mlp *mlp, const uint32_t *tokens, struct matrix x,
            struct matrix out, struct error *err);

/* For a mixture of experts. run_router() fills forward->picks and forward->normed, and gives the
 * shared experts' output. run_experts() then adds the routed ones' to the first `tokens` states. */
size_t experts_bytes_per_token(const struct architecture *architecture);
int run_router(struct forward *forward, const struct model *model, const struct block *block,
               const struct batch *batch, struct matrix x, struct matrix out, struct error *err);
int run_experts(struct forward *forward, const struct model *model, const struct block *block,
                size_t tokens, struct states *states, struct error *err);
