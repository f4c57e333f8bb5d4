/* The inner loop of matrix products, and the layout of its operands (Goto and van de Geijn, 2008).
 *
 * The depth is the dimension that a product sums over. It is counted in words: one F32, or two BF16
 * that follow each other in depth. A line is 16 words. */
#pragma once

#include <stdbool.h>

#include "quant/kernels.h"
#include "quant/matrix.h"

enum {
    LINE_WORDS = 16,

    /* The left operand lies in strips of rows: [depth / LINE_WORDS][STRIP_ROWS][LINE_WORDS]. */
    STRIP_ROWS = 12,

    /* The right one lies in panels of columns: [depth][PANEL_COLS]. */
    PANEL_COLS = LINE_WORDS,
    TILE_COLS = 2 * PANEL_COLS,
};

/* out = kept * out + factor * (a strip times two panels), where kept is 0 or 1 and factor is 1 or
 * -1. Each sum is taken in order of depth, by fused multiply-adds. */
struct gemm_tile {
    const float *strip, *panels[2];
    size_t depth; /* a multiple of LINE_WORDS */
    float *out;
    size_t stride;
    float factor;
    bool is_kept;
};

struct gemm_kernel {
    const char *name;
    void (*multiply)(const struct gemm_tile *tile);

    /* Makes a line of each of the first `count` columns of a square of words. */
    void (*transpose)(float *lines, const float *square, size_t stride, size_t count);

    /* Both are NULL for F32. The first makes a line of BF16 from each row of 32 values, and the
     * second from each two rows of 16. */
    void (*narrow_run)(float *lines, const float *rows, size_t stride, size_t count);
    void (*narrow_pairs)(float *lines, const float *rows, size_t stride, size_t count);
};

/* The first is for x86-64 without FMA, and rounds each product. */
extern const struct gemm_kernel gemm_c;
extern const struct gemm_kernel gemm_avx2, gemm_avx512, gemm_avx512_bf16, gemm_neon;
void transpose_square_avx512(float *lines, const float *square, size_t stride, size_t count);
