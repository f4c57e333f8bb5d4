/* What the kinds of attention share: RoPE, and softmax(q k^T * scale) v for each head. */
#pragma once

#include "src/model/pass.h"

/* Queries attended at a time. */
enum { QUERY_TILE = 128 };

struct head_shape {
    uint64_t heads, kv_heads;
    uint64_t width, value_width; /* of a query or key head, and of a value head */
};

/* The one that most families have in every layer. */
struct head_shape usual_heads(const struct architecture *architecture);

/* Each matrix has a row for each token, and in it the heads side by side. */
struct heads {
    struct head_shape shape;
    struct matrix mixed;        /* [tokens, heads * value_width] */
    struct matrix q;            /* [tokens, heads * width] */
    struct matrix k;            /* [tokens, kv_heads * width] */
    struct matrix v;            /* [tokens, kv_heads * value_width] */
    const struct tensor *sinks; /* [heads], or NULL */

    /* Where `pool` is not 0: an entry for each full pool of so many tokens, as key and as value of
     * all heads. A query attends to those that are whole by then, as well as to its window. */
    size_t pool;
    struct matrix pooled; /* [tokens / pool, width] */
};

/* Those of the sample that starts at this token of the batch. */
static inline struct matrix pooled_entries(const struct heads *heads, size_t start, size_t tokens)
{
    return rows_of(heads->pooled, start / heads->pool, tokens / heads->pool);
}

/* The values that they take from the pool, for each token. */
uint64_t heads_pool_width(struct head_shape shape);
struct heads heads_take(struct pass *pass, struct head_shape shape, size_t tokens);

/* Applies RoPE to each run of `stride` channels, from its channel `offset` on. */
void apply_rope(const struct pass *pass, struct matrix x, size_t stride, size_t offset);
void undo_rope(const struct pass *pass, struct matrix x, size_t stride, size_t offset);

/* An RMS norm of each head, with no weight. `out` may be x. */
void norm_heads(const struct pass *pass, struct matrix out, struct matrix x, size_t width);

/* Fills `mixed`, which may be q, and then drops the others from the pool. */
int heads_attend(struct pass *pass, const struct heads *heads, struct error *err);
