/* What the kinds of attention share: RoPE, and softmax(q k^T * scale) v for each head. */
#pragma once

#include "src/model/pass.h"

/* Queries attended at a time. */
enum { QUERY_TILE = 128 };

/* Each has a row for each token, and in it the heads side by side. */
struct heads {
    struct matrix mixed; /* [tokens, heads * value_width] */
    struct matrix q;     /* [tokens, heads * head_width] */
    struct matrix k;     /* [tokens, kv_heads * head_width] */
    struct matrix v;     /* [tokens, kv_heads * value_width] */
};

/* The values that they take from the pool, for each token. */
uint64_t heads_pool_width(const struct architecture *architecture);
struct heads heads_take(struct pass *pass, size_t tokens);

/* Applies RoPE to each run of `stride` channels, from its channel `offset` on. */
void apply_rope(const struct pass *pass, struct matrix x, size_t stride, size_t offset);

/* Fills `mixed`, and then drops q, k and v from the pool. */
int heads_attend(struct pass *pass, const struct heads *heads, struct error *err);
