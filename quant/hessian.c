#include "quant/hessian.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "quant/cholesky.h"
#include "quant/layer_math.h"

enum { TILE = 384, BAND_ROWS = 32, DAMPING_TRIES = 3 };

struct addition {
    const struct hessian *hessian;
    struct gemm gemm;
    struct matrix x;
    size_t segment_tiles;
};

/* The work on one segment. Factoring destroys its lower triangle, so a copy waits in the upper one
 * and in `diagonal`. */
struct segment {
    struct matrix h;
    const float *divisors;
    const uint32_t *order;
    float *diagonal;
    unsigned threads;
};

struct factoring {
    const struct hessian *hessian;
    const float *divisors;
    float *diagonal;
    unsigned threads;
    atomic_bool has_failed;
};

size_t segment_width(size_t width, size_t group)
{
    size_t even = width ? divide_up(width, divide_up(width, MOST_SEGMENT)) : 0;

    return group && even < width ? divide_up(even, group) * group : even;
}

size_t hessian_values(size_t width)
{
    return width * segment_width(width, MOST_GROUP);
}

struct matrix hessian_segment(const struct hessian *hessian, size_t first)
{
    size_t step = segment_width(hessian->width, hessian->group);
    size_t side = MIN(hessian->width - first, step);
    return matrix_of(hessian->values + first * step, side, side);
}

size_t segment_count(const struct hessian *hessian)
{
    return divide_up(hessian->width, MAX(segment_width(hessian->width, hessian->group), 1));
}

static void add_tile(void *context, size_t item)
{
    const struct addition *job = context;
    const struct hessian *hessian = job->hessian;
    size_t first = item / job->segment_tiles * segment_width(hessian->width, hessian->group);
    struct triangle_place at = triangle_place_of(item % job->segment_tiles);
    struct matrix h = hessian_segment(hessian, first), x = cols_of(job->x, first, h.cols);
    enum gemm_update update = hessian->tokens ? GEMM_ADD : GEMM_SET;

    if (at.row * TILE >= h.rows) /* the last segment is narrower */
        return;
    struct matrix out = cols_from(rows_from(h, at.row * TILE, TILE), at.col * TILE, TILE);
    struct operand left = transposed(cols_from(x, at.row * TILE, TILE));

    if (at.row == at.col)
        gemm_multiply_lower(job->gemm, out, update, left);
    else
        gemm_multiply(job->gemm, out, update, left, as_is(cols_from(x, at.col * TILE, TILE)));
}

void hessian_add(struct hessian *hessian, struct matrix x, struct gemm gemm, unsigned threads)
{
    size_t side = divide_up(segment_width(hessian->width, hessian->group), TILE);
    struct addition job = { hessian, gemm, x, triangle_size(side) };

    parallel_for(threads, segment_count(hessian) * job.segment_tiles, add_tile, &job);
    hessian->tokens += x.rows;
}

/* Copies a band of the lower triangle to the upper one and to `diagonal`. */
static void save_band(void *context, size_t item)
{
    const struct segment *segment = context;
    struct matrix h = segment->h;
    size_t first = item * BAND_ROWS, end = MIN(first + BAND_ROWS, h.rows);

    transpose(cols_of(rows_of(h, 0, first), first, end - first),
              cols_of(rows_of(h, first, end - first), 0, first));
    for (size_t i = first; i < end; i++) {
        for (size_t j = first; j < i; j++)
            row_of(h, j)[i] = row_of(h, i)[j];
        segment->diagonal[i] = row_of(h, i)[i];
    }
}

static void save(struct segment *segment)
{
    parallel_for(segment->threads, divide_up(segment->h.rows, BAND_ROWS), save_band, segment);
}

static void divide_row(void *context, size_t i)
{
    const struct segment *segment = context;
    float *row = row_of(segment->h, i);

    for (size_t j = 0; j <= i; j++)
        row[j] /= segment->divisors[i] * segment->divisors[j];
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
    enum { MOST_GROUPS = MOST_SEGMENT / LEAST_GROUP };
    size_t groups = width / MAX(group, 1);
    float energies[MOST_GROUPS] = { 0 };
    uint32_t ranking[MOST_GROUPS];

    for (size_t i = 0; i < width; i++)
        energies[i / group] += diagonal[i];
    sort_by_importance(ranking, 0, groups, energies);
    for (size_t i = 0; i < groups; i++)
        sort_by_importance(order + i * group, ranking[i] * group, group, diagonal);
}

/* From the saved copy. */
static void reorder_row(void *context, size_t i)
{
    const struct segment *segment = context;
    const uint32_t *order = segment->order;
    struct matrix h = segment->h;

    row_of(h, i)[i] = segment->diagonal[order[i]];
    for (size_t j = 0; j < i; j++)
        row_of(h, i)[j] = row_of(h, MIN(order[i], order[j]))[MAX(order[i], order[j])];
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

static void normalize_row(void *context, size_t i)
{
    const struct segment *segment = context;

    multiply_each(row_of(segment->h, i), row_of(segment->h, i), segment->diagonal, i + 1);
}

/* Leaves 1 / sqrt(D) in `diagonal`. */
static bool normalize_columns(struct segment *segment)
{
    struct matrix h = segment->h;

    for (size_t i = 0; i < h.rows; i++)
        segment->diagonal[i] = 1 / row_of(h, i)[i];
    parallel_for_rows(segment->threads, h.rows, normalize_row, segment);
    /* A NaN or infinity anywhere reaches a later pivot. */
    for (size_t i = 0; i < h.rows; i++)
        if (!isnormal(segment->diagonal[i]))
            return false;
    return true;
}

static bool damp_and_factor(struct segment *segment, size_t tokens)
{
    /* The fewer the tokens, the more of what H shows is chance. */
    float damping = 0.003f + 0.25f * (float)segment->h.rows / (float)tokens;

    for (int i = 0; i < DAMPING_TRIES; i++) {
        if (i) {
            restore(segment->h);
            damping *= 10;
        }
        set_damped_diagonal(segment->h, segment->diagonal, damping);
        if (cholesky(segment->h, segment->threads))
            return normalize_columns(segment);
    }
    return false;
}

static void factor_segment(void *context, size_t item)
{
    struct factoring *job = context;
    const struct hessian *hessian = job->hessian;
    size_t first = item * segment_width(hessian->width, hessian->group);
    struct segment segment = { hessian_segment(hessian, first), job->divisors + first,
                               .diagonal = job->diagonal + first, .threads = job->threads };
    size_t side = segment.h.rows;

    parallel_for_rows(job->threads, side, divide_row, &segment);
    save(&segment);
    if (hessian->order) {
        segment.order = hessian->order + first;
        choose_order(hessian->order + first, side, hessian->group ? hessian->group : side,
                     segment.diagonal);
        parallel_for_rows(job->threads, side, reorder_row, &segment);
        save(&segment);
    }
    if (!damp_and_factor(&segment, hessian->tokens))
        job->has_failed = true;
    for (size_t i = 0; hessian->pivots && i < side; i++)
        hessian->pivots[first + i] = 1 / (segment.diagonal[i] * segment.diagonal[i]);
}

bool hessian_factor(struct hessian *hessian, const float *divisors, unsigned threads,
                    float *scratch)
{
    struct factoring job = { hessian, divisors, scratch, threads, false };

    parallel_for(threads, segment_count(hessian), factor_segment, &job);
    return !job.has_failed;
}
