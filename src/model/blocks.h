/* The kinds of block. Each turns a batch's normed input `x`, which it may overwrite, into `out`. */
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
