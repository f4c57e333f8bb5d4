#include "quant/channels.h"

#include <math.h>

#include "quant/layer_math.h"
#include "quant/vectorize.h"

/* Columns are summed in strips, each by one thread, so that the order of the sums is fixed. */
enum { STRIP = 256 };

static size_t strip_end(size_t first, size_t width)
{
    return first + STRIP < width ? first + STRIP : width;
}

VECTORIZED static void add_token(struct channel_figures figures, const float *x, size_t first,
                                 size_t end, float inverse_square)
{
#pragma omp simd
    for (size_t j = first; j < end; j++) {
        float square = x[j] * x[j] * inverse_square + 1e-12f; /* whose square is still normal */
        figures.low[j] = smaller(x[j], figures.low[j]);
        figures.high[j] = larger(x[j], figures.high[j]);
        figures.fourth_powers[j] += square * square;
    }
}

bool channels_add(struct channel_figures figures, struct matrix x, const float *weights,
                  float *scratch, unsigned threads)
{
    bool is_finite = true;

#pragma omp parallel num_threads(threads)
    {
#pragma omp for reduction(&& : is_finite)
        for (size_t row = 0; row < x.rows; row++) {
            float mean = sum_of_squares(row_of(x, row), x.cols) / (float)x.cols;
            is_finite = is_finite && isfinite(mean);
            scratch[row] = sqrtf(weights[row]) / sqrtf(mean + 1e-30f);
        }
#pragma omp for
        for (size_t first = 0; first < x.cols; first += STRIP)
            for (size_t row = 0; row < x.rows; row++)
                add_token(figures, row_of(x, row), first, strip_end(first, x.cols), scratch[row]);
    }
    return is_finite;
}

void column_norms(float *out, struct matrix x, unsigned threads)
{
#pragma omp parallel for num_threads(threads)
    for (size_t first = 0; first < x.cols; first += STRIP) {
        size_t end = strip_end(first, x.cols);
        float sums[STRIP] = { 0 };
        for (size_t row = 0; row < x.rows; row++)
            for (size_t j = first; j < end; j++)
                sums[j - first] += row_of(x, row)[j] * row_of(x, row)[j];
        for (size_t j = first; j < end; j++)
            out[j] = sqrtf(sums[j - first]);
    }
}
