#include "quant/gptq.h"

#include <string.h>

#include "quant/layer_math.h"

#include "quant/vectorize.h"

/* The weights are worked on transposed, so that a column is a row in memory and is rounded as one
 * vector. This leaves their errors in its place. */
VECTORIZED static void subtract_rounded(float *weights, const float *codes, const float *scales,
                                        size_t n)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        weights[i] -= codes[i] * scales[i];
}

/* Rounds columns `first` to `end` of a segment, whose later ones hold their errors by now. Leaves
 * the codes in `targets`. */
static void round_block(enum code code, struct matrix columns, struct matrix factor, size_t first,
                        size_t end, const float *scales, struct matrix targets)
{
    size_t n = columns.cols, later = columns.rows - end;
    struct matrix strip = cols_of(factor, first, end - first);

    memcpy(targets.values, row_of(columns, first), targets.rows * n * sizeof(float));
    if (later)
        add_column_products(targets, rows_of(strip, end, later), rows_of(columns, end, later));
    for (size_t j = targets.rows; j--;) {
        float *errors = row_of(columns, first + j);
        round_to_codes(code, row_of(targets, j), scales, n);
        subtract_rounded(errors, row_of(targets, j), scales, n);
        for (size_t i = 0; i < j; i++)
            add_scaled(row_of(targets, i), errors, n, row_of(strip, first + j)[i]);
    }
}

static void store_codes(int8_t *codes, size_t stride, struct matrix targets)
{
    for (size_t row = 0; row < targets.cols; row++)
        for (size_t j = 0; j < targets.rows; j++)
            codes[row * stride + j] = (int8_t)row_of(targets, j)[row];
}

void gptq_round(enum code code, struct matrix weights, const struct hessian *factor,
                const float *scales, int8_t *codes, float *scratch)
{
    for (size_t start = 0; start < weights.cols; start += segment_width(weights.cols)) {
        struct matrix segment = hessian_segment(factor, start);
        struct matrix columns = matrix_of(scratch, segment.cols, weights.rows);

        transpose(columns, cols_of(weights, start, segment.cols));
        for (size_t end = segment.cols, first; end; end = first) {
            first = (end - 1) / GPTQ_COLUMNS * GPTQ_COLUMNS;
            struct matrix targets =
                matrix_of(row_of(columns, columns.rows), end - first, weights.rows);
            round_block(code, columns, segment, first, end, scales, targets);
            store_codes(codes + start + first, weights.stride, targets);
        }
    }
}
