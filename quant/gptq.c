#include "quant/gptq.h"

#include <string.h>

#include "quant/layer_math.h"
#include "quant/scales.h"
#include "quant/vectorize.h"

/* Some columns, each laid out as a row so that all of its weights are rounded together. */
struct columns {
    struct matrix targets; /* what is to be rounded; then the codes */
    struct matrix weights; /* then their errors */
};

VECTORIZED static void round_column(float *targets, float *weights, const float *scales, size_t n)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++) {
        targets[i] =
            round_to_even(larger(-INT8_LARGEST, smaller(INT8_LARGEST, targets[i] / scales[i])));
        weights[i] -= targets[i] * scales[i];
    }
}

static void round_columns(struct columns columns, struct matrix factor, const float *scales)
{
    size_t n = columns.targets.cols;

    for (size_t j = factor.rows; j--;) {
        float *errors = row_of(columns.weights, j);
        round_column(row_of(columns.targets, j), errors, scales, n);
        for (size_t i = 0; i < j; i++)
            add_scaled(row_of(columns.targets, i), errors, n, row_of(factor, j)[i]);
    }
}

/* Rounds columns `first` to `end` of a segment, whose later ones are done. */
static void round_block(struct matrix weights, struct matrix factor, size_t first, size_t end,
                        const float *scales, int8_t *codes, float *scratch)
{
    size_t height = weights.rows, count = end - first, later = weights.cols - end;
    struct matrix owed = matrix_of(scratch, height, count), strip = cols_of(factor, first, count);
    struct columns columns = { matrix_of(scratch + height * count, count, height),
                               matrix_of(scratch + 2 * height * count, count, height) };

    if (later)
        multiply(owed, cols_of(weights, end, later), rows_of(strip, end, later), false);
    else
        memset(owed.values, 0, height * count * sizeof(float));
    for (size_t row = 0; row < height; row++)
        for (size_t j = 0; j < count; j++) {
            float weight = row_of(weights, row)[first + j];
            row_of(columns.weights, j)[row] = weight;
            row_of(columns.targets, j)[row] = weight + row_of(owed, row)[j];
        }
    round_columns(columns, rows_of(strip, first, count), scales);
    for (size_t row = 0; row < height; row++)
        for (size_t j = 0; j < count; j++) {
            row_of(weights, row)[first + j] = row_of(columns.weights, j)[row];
            codes[row * weights.stride + first + j] = (int8_t)row_of(columns.targets, j)[row];
        }
}

void gptq_round(struct matrix weights, const struct hessian *factor, const float *scales,
                int8_t *codes, float *scratch)
{
    for (size_t start = 0; start < weights.cols; start += segment_width(weights.cols)) {
        struct matrix segment = hessian_segment(factor, start);
        for (size_t end = segment.cols, first; end; end = first) {
            first = (end - 1) / GPTQ_COLUMNS * GPTQ_COLUMNS;
            round_block(cols_of(weights, start, segment.cols), segment, first, end, scales,
                        codes + start, scratch);
        }
    }
}
