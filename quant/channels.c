#include "quant/channels.h"

#include <math.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "quant/layer_math.h"
#include "quant/vectorize.h"

/* Columns are summed in strips, each by one thread, so that the order of the sums is fixed. */
enum { STRIP = 128, ROWS_AHEAD = 8, LINE = 16 };

struct addition {
    struct channel_figures figures;
    struct matrix x;
    const float *weights;
    float *factors; /* of each row's squares; NaN if it is not finite */
};

struct lengths {
    float *out;
    struct matrix x;
};

VECTORIZED static void add_token(struct channel_figures figures, const float *x, size_t n,
                                 float inverse_square)
{
#pragma omp simd
    for (size_t j = 0; j < n; j++) {
        float square = x[j] * x[j] * inverse_square + 1e-12f; /* whose square is still normal */
        figures.low[j] = smaller(x[j], figures.low[j]);
        figures.high[j] = larger(x[j], figures.high[j]);
        figures.fourth_powers[j] += square * square;
    }
}

static void find_factor(void *context, size_t row)
{
    const struct addition *job = context;
    float mean = sum_of_squares(row_of(job->x, row), job->x.cols) / (float)job->x.cols;

    job->factors[row] = isfinite(mean) ? sqrtf(job->weights[row]) / sqrtf(mean + 1e-30f) : NAN;
}

/* The sums are kept apart until the end, since a neighbour's would share their cache lines. */
static void add_strip(void *context, size_t item)
{
    const struct addition *job = context;
    size_t first = item * STRIP;
    struct matrix x = cols_from(job->x, first, STRIP);
    _Alignas(64) float low[STRIP] = { 0 }, high[STRIP] = { 0 }, fourth_powers[STRIP] = { 0 };

    for (size_t row = 0; row < x.rows; row++) {
        for (size_t j = 0; j < x.cols && row + ROWS_AHEAD < x.rows; j += LINE)
            __builtin_prefetch(row_of(x, row + ROWS_AHEAD) + j);
        add_token((struct channel_figures){ low, high, fourth_powers }, row_of(x, row), x.cols,
                  job->factors[row]);
    }
    for (size_t j = 0; j < x.cols; j++) {
        job->figures.low[first + j] = smaller(low[j], job->figures.low[first + j]);
        job->figures.high[first + j] = larger(high[j], job->figures.high[first + j]);
        job->figures.fourth_powers[first + j] += fourth_powers[j];
    }
}

bool channels_add(struct channel_figures figures, struct matrix x, const float *weights,
                  float *scratch, unsigned threads)
{
    struct addition job = { figures, x, weights, scratch };

    parallel_for_rows(threads, x.rows, find_factor, &job);
    parallel_for(threads, divide_up(x.cols, STRIP), add_strip, &job);
    for (size_t row = 0; row < x.rows; row++)
        if (isnan(scratch[row]))
            return false;
    return true;
}

static void measure_strip(void *context, size_t item)
{
    const struct lengths *job = context;
    struct matrix x = cols_from(job->x, item * STRIP, STRIP);
    float sums[STRIP] = { 0 };

    for (size_t row = 0; row < x.rows; row++)
        for (size_t j = 0; j < x.cols; j++)
            sums[j] += row_of(x, row)[j] * row_of(x, row)[j];
    for (size_t j = 0; j < x.cols; j++)
        job->out[item * STRIP + j] = sqrtf(sums[j]);
}

void column_norms(float *out, struct matrix x, unsigned threads)
{
    parallel_for(threads, divide_up(x.cols, STRIP), measure_strip, &(struct lengths){ out, x });
}
