/* Matrix products, on the calling thread. An element of the result has the same bits however the
 * rows and columns are cut into parts, so callers may share those out as suits their threads. */
#pragma once

#include "quant/encoding.h"
#include "quant/gemm_kernel.h"

/* How products are computed. The sums are always F32. */
struct gemm {
    const struct gemm_kernel *kernel;
    enum precision precision; /* of the operands: F32 or BF16 */
};

/* With this processor's best kernel. Any processor can do either precision. */
struct gemm gemm_for(enum precision precision);

/* BF16 where that is faster than F32. */
enum precision fastest_precision(void);

/* The sum of each so many words of depth is added to the output by itself. So a caller that cuts
 * the depth into parts gets the same bits if it cuts at multiples of this. */
enum { BLOCK_DEPTH = 256 };

/* ---- Operands that are used once ---- */

struct operand {
    struct matrix matrix;
    bool is_transposed;
};

static inline struct operand as_is(struct matrix matrix)
{
    return (struct operand){ matrix, false };
}

static inline struct operand transposed(struct matrix matrix)
{
    return (struct operand){ matrix, true };
}

enum gemm_update { GEMM_SET, GEMM_ADD, GEMM_SUBTRACT };

/* out = left right; or out += that, or out -= that. */
void gemm_multiply(struct gemm gemm, struct matrix out, enum gemm_update update,
                   struct operand left, struct operand right);

/* The same for left left^T, of which only the lower triangle is touched. */
void gemm_multiply_lower(struct gemm gemm, struct matrix out, enum gemm_update update,
                         struct operand left);

/* out = a^T */
void transpose(struct matrix out, struct matrix a);

/* In F32: out = a b, and out = a b^T; with `adds`, out += those. */
void multiply(struct matrix out, struct matrix a, struct matrix b, bool adds);
void multiply_transposed(struct matrix out, struct matrix a, struct matrix b, bool adds);

/* ---- Operands that are packed once, and used many times ---- */

/* Rows of a left operand, or columns of a right one. It has room for a whole number of strips or
 * panels. */
struct packed {
    float *words;
    size_t depth;
};

static inline size_t values_per_word(struct gemm gemm)
{
    return gemm.kernel->narrow_run ? 2 : 1;
}

/* The words that so many values of depth become. */
size_t packed_depth(struct gemm gemm, size_t values);

/* From that row or column on, which must begin a strip or a panel. */
static inline struct packed packed_from(struct packed packed, size_t first)
{
    return (struct packed){ packed.words + first * packed.depth, packed.depth };
}

/* `first_value` is where the operand begins in depth, a multiple of DEPTH_STEP. */
enum { DEPTH_STEP = 2 * LINE_WORDS };
void pack_left(struct gemm gemm, struct packed out, size_t first_value, struct operand left);
void pack_right(struct gemm gemm, struct packed out, size_t first_value, struct operand right);

/* The left operand may be deeper than the right one, and then the rest of it is not used. */
void multiply_packed(struct gemm gemm, struct matrix out, enum gemm_update update,
                     struct packed left, struct packed right);
