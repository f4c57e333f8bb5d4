#include "quant/hessian.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "quant/layer_math.h"

/* Tiles have one size for any number of threads, so that the bits repeat. */
enum { TILE = 384, DAMPING_TRIES = 3 };

static size_t count_of(size_t width, size_t step)
{
    return (width + step - 1) / step;
}

static size_t part_at(size_t first, size_t step, size_t width)
{
    return width - first < step ? width - first : step;
}

size_t segment_width(size_t width, size_t group)
{
    size_t even = width ? count_of(width, count_of(width, MOST_SEGMENT)) : 0;

    return group && even < width ? count_of(even, group) * group : even;
}

size_t hessian_values(size_t width)
{
    return width * segment_width(width, MOST_GROUP);
}

struct matrix hessian_segment(const struct hessian *hessian, size_t first)
{
    size_t step = segment_width(hessian->width, hessian->group);
    size_t side = part_at(first, step, hessian->width);
    return matrix_of(hessian->values + first * step, side, side);
}

static struct matrix strip_of(struct matrix x, size_t tile)
{
    return cols_of(x, tile * TILE, part_at(tile * TILE, TILE, x.cols));
}

static struct matrix tile_of(struct matrix h, size_t row, size_t col)
{
    return strip_of(rows_of(h, row * TILE, part_at(row * TILE, TILE, h.rows)), col);
}

void hessian_add(struct hessian *hessian, struct matrix x, unsigned threads)
{
#pragma omp parallel num_threads(threads)
    for (size_t first = 0; first < x.cols; first += segment_width(x.cols, hessian->group)) {
        struct matrix h = hessian_segment(hessian, first), part = cols_of(x, first, h.cols);
        size_t tiles = count_of(h.rows, TILE);
#pragma omp for schedule(dynamic) collapse(2) nowait
        for (size_t row = 0; row < tiles; row++)
            for (size_t col = 0; col < tiles; col++)
                if (col <= row)
                    add_column_products(tile_of(h, row, col), strip_of(part, row),
                                        strip_of(part, col));
    }
    hessian->tokens += x.rows;
}

static bool cholesky(struct matrix h, unsigned threads)
{
    size_t tiles = count_of(h.rows, TILE);

    for (size_t step = 0; step < tiles; step++) {
        if (!cholesky_lower(tile_of(h, step, step)))
            return false;
#pragma omp parallel num_threads(threads)
        {
#pragma omp for schedule(dynamic)
            for (size_t i = step + 1; i < tiles; i++)
                divide_by_transposed_lower(tile_of(h, i, step), tile_of(h, step, step));
#pragma omp for schedule(dynamic) collapse(2)
            for (size_t i = step + 1; i < tiles; i++)
                for (size_t j = step + 1; j < tiles; j++)
                    if (j <= i)
                        subtract_transposed(tile_of(h, i, j), tile_of(h, i, step),
                                            tile_of(h, j, step));
        }
    }
    return true;
}

/* Factoring destroys the lower triangle, so a copy waits in the upper one and in `diagonal`. */
static void divide_and_save(struct matrix h, const float *divisors, float *diagonal,
                            unsigned threads)
{
#pragma omp parallel for schedule(dynamic, 64) num_threads(threads)
    for (size_t i = 0; i < h.rows; i++) {
        float *row = row_of(h, i);
        for (size_t j = 0; j <= i; j++)
            row_of(h, j)[i] = row[j] = row[j] / (divisors[i] * divisors[j]);
        diagonal[i] = row[i];
    }
}

static int by_importance(const void *left, const void *right, void *importance)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    float of_a = ((const float *)importance)[a], of_b = ((const float *)importance)[b];

    return of_a != of_b ? (of_a > of_b) - (of_a < of_b) : (a > b) - (a < b);
}

static void sort_by_importance(uint32_t *order, size_t first, size_t count, float *importance)
{
    for (size_t i = 0; i < count; i++)
        order[i] = (uint32_t)(first + i);
    qsort_r(order, count, sizeof *order, by_importance, importance);
}

/* GPTQ rounds the last place first, when most columns are left to make up for its error. So the
 * groups, and the channels of each, go from the least energy to the most. */
static void choose_order(uint32_t *order, size_t width, size_t group, float *diagonal)
{
    enum { MOST_GROUPS = MOST_SEGMENT / 32 };
    size_t groups = width / group;
    float energies[MOST_GROUPS] = { 0 };
    uint32_t ranking[MOST_GROUPS];

    for (size_t i = 0; i < width; i++)
        energies[i / group] += diagonal[i];
    sort_by_importance(ranking, 0, groups, energies);
    for (size_t i = 0; i < groups; i++)
        sort_by_importance(order + i * group, ranking[i] * group, group, diagonal);
}

/* Of a matrix that divide_and_save() has left. */
static void reorder(struct matrix h, const uint32_t *order, float *diagonal, unsigned threads)
{
#pragma omp parallel for schedule(dynamic, 64) num_threads(threads)
    for (size_t i = 0; i < h.rows; i++) {
        row_of(h, i)[i] = diagonal[order[i]];
        for (size_t j = 0; j < i; j++)
            row_of(h, i)[j] =
                order[i] < order[j] ? row_of(h, order[i])[order[j]] : row_of(h, order[j])[order[i]];
    }
#pragma omp parallel for schedule(dynamic, 64) num_threads(threads)
    for (size_t i = 0; i < h.rows; i++) {
        for (size_t j = 0; j < i; j++)
            row_of(h, j)[i] = row_of(h, i)[j];
        diagonal[i] = row_of(h, i)[i];
    }
}

static void restore(struct matrix h)
{
    for (size_t i = 0; i < h.rows; i++)
        for (size_t j = 0; j < i; j++)
            row_of(h, i)[j] = row_of(h, j)[i];
}

/* Half by the mean, so that a channel that calibration left idle is not taken to be free. */
static void set_damped_diagonal(struct matrix h, const float *diagonal, float damping)
{
    double sum = FLT_MIN;

    for (size_t i = 0; i < h.rows; i++)
        sum += diagonal[i];
    for (size_t i = 0; i < h.rows; i++)
        row_of(h, i)[i] = diagonal[i] + damping * (diagonal[i] + (float)(sum / (double)h.rows)) / 2;
}

static bool normalize_columns(struct matrix h, float *inverses, unsigned threads)
{
    for (size_t i = 0; i < h.rows; i++)
        inverses[i] = 1 / row_of(h, i)[i];
#pragma omp parallel for schedule(dynamic, 64) num_threads(threads)
    for (size_t i = 0; i < h.rows; i++)
        multiply_each(row_of(h, i), row_of(h, i), inverses, i + 1);
    /* A NaN or infinity anywhere reaches a later pivot. */
    for (size_t i = 0; i < h.rows; i++)
        if (!isnormal(inverses[i]))
            return false;
    return true;
}

/* Leaves 1 / sqrt(D) in `diagonal`. */
static bool factor_segment(struct matrix h, size_t tokens, unsigned threads, float *diagonal)
{
    /* The fewer the tokens, the more of what H shows is chance. */
    float damping = 0.003f + 0.25f * (float)h.rows / (float)tokens;

    for (int i = 0; i < DAMPING_TRIES; i++) {
        if (i) {
            restore(h);
            damping *= 10;
        }
        set_damped_diagonal(h, diagonal, damping);
        if (cholesky(h, threads))
            return normalize_columns(h, diagonal, threads);
    }
    return false;
}

bool hessian_factor(struct hessian *hessian, const float *divisors, unsigned threads,
                    float *scratch)
{
    size_t step = segment_width(hessian->width, hessian->group);

    for (size_t first = 0; first < hessian->width; first += step) {
        struct matrix h = hessian_segment(hessian, first);
        divide_and_save(h, divisors + first, scratch, threads);
        if (hessian->order) {
            choose_order(hessian->order + first, h.rows, hessian->group ? hessian->group : h.rows,
                         scratch);
            reorder(h, hessian->order + first, scratch, threads);
        }
        if (!factor_segment(h, hessian->tokens, threads, scratch))
            return false;
        for (size_t i = 0; hessian->pivots && i < h.rows; i++)
            hessian->pivots[first + i] = 1 / (scratch[i] * scratch[i]);
    }
    return true;
}
