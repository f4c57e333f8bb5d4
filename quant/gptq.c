#include "quant/gptq.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "quant/cholesky.h"
#include "quant/int4.h"
#include "quant/layer_math.h"
#include "quant/vectorize.h"

/* The weights are worked on transposed, so that a column is a row in memory and is rounded as one
 * vector. A block is some columns of a segment, whose later ones have been rounded. */
struct block {
    enum code code;
    struct matrix weights; /* rounding leaves their errors in their place */
    struct matrix targets; /* with what the later columns add; rounding leaves the codes here */
    struct matrix factor;  /* the block's square of L */
    const float *pivots;   /* of its columns, or NULL */
};

VECTORIZED static void subtract_rounded(float *weights, const float *codes, const float *scales,
                                        size_t n)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        weights[i] -= codes[i] * scales[i];
}

/* costs += pivot * (targets - their nearest INT4 values)^2 */
VECTORIZED static void add_costs(float *costs, const float *targets, const float *scales, size_t n,
                                 float pivot)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++) {
        float code = round_to_even(larger(-8, smaller(7, targets[i] / scales[i])));
        float error = targets[i] - code * scales[i];
        costs[i] += pivot * error * error;
    }
}

/* Adds to each row's cost, unless `costs` is NULL. */
static void round_block(const struct block *block, const float *scales, float *costs)
{
    struct matrix targets = block->targets;
    size_t n = targets.cols;

    for (size_t j = targets.rows; j--;) {
        float *errors = row_of(block->weights, j);
        if (costs)
            add_costs(costs, row_of(targets, j), scales, n, block->pivots[j]);
        round_to_codes(block->code, row_of(targets, j), scales, n);
        subtract_rounded(errors, row_of(targets, j), scales, n);
        for (size_t i = 0; i < j; i++)
            add_scaled(row_of(targets, i), errors, n, row_of(block->factor, j)[i]);
    }
}

static void find_unclipped_scales(float *scales, struct matrix columns)
{
    for (size_t row = 0; row < columns.cols; row++) {
        struct range range = { 0, 0 };
        for (size_t j = 0; j < columns.rows; j++) {
            range.low = smaller(row_of(columns, j)[row], range.low);
            range.high = larger(row_of(columns, j)[row], range.high);
        }
        scales[row] = unclipped_int4_scale(range);
    }
}

/* The scales that are tried for a group, over its unclipped one. */
enum { GROUP_TRIALS = 16 };
#define WIDEST_TRIAL 1.08f
#define TRIAL_STEP 0.025f

/* For a block that is one group. Each error that is fed back moves the columns after it, so only
 * rounding the group tells what a scale costs. `scratch` holds the group twice. */
static void choose_group_scales(const struct block *block, float *scales, float *scratch)
{
    size_t rows = block->targets.cols, size = block->targets.rows * block->targets.stride;
    float unclipped[GPTQ_ROWS], tried[GPTQ_ROWS], least_costs[GPTQ_ROWS];
    struct block trial = *block;

    trial.weights.values = scratch;
    trial.targets.values = scratch + size;
    find_unclipped_scales(unclipped, block->targets);
    for (int k = 0; k < GROUP_TRIALS; k++) {
        float ratio = WIDEST_TRIAL - TRIAL_STEP * (float)k;
        float costs[GPTQ_ROWS] = { 0 };

        for (size_t row = 0; row < rows; row++)
            tried[row] = nearest_int4_scale(unclipped[row] * ratio);
        memcpy(trial.weights.values, block->weights.values, size * sizeof(float));
        memcpy(trial.targets.values, block->targets.values, size * sizeof(float));
        round_block(&trial, tried, costs);
        for (size_t row = 0; row < rows; row++)
            if (!k || costs[row] < least_costs[row]) {
                least_costs[row] = costs[row];
                scales[row] = tried[row];
            }
    }
}

VECTORIZED static float row_cost(const float *row, const float *pivots, size_t n, float scale)
{
    float cost = 0, inverse = 1 / scale;

#pragma omp simd reduction(+ : cost)
    for (size_t i = 0; i < n; i++) {
        float error = row[i] - scale * round_to_even(larger(-8, smaller(7, row[i] * inverse)));
        cost += pivots[i] * error * error;
    }
    return cost;
}

/* Rounding a whole row for each scale would take too long, so the feedback is left out. */
static float choose_row_scale(const float *row, const float *pivots, size_t n)
{
    enum { MOST_TRIALS = 64, PATIENCE = 6 };
    float unclipped = unclipped_int4_scale(range_of(row, NULL, n)), best = 0, least_cost = 0;

    for (int k = 0, best_k = 0; k < MOST_TRIALS && k <= best_k + PATIENCE; k++) {
        float scale = nearest_int4_scale(unclipped * powf(0.95f, (float)k));
        float cost = row_cost(row, pivots, n, scale);
        if (!k || cost < least_cost) {
            best = scale;
            least_cost = cost;
            best_k = k;
        }
    }
    return best;
}

static size_t channel_at(const struct hessian *factor, size_t start, size_t place)
{
    return start + (factor->order ? factor->order[start + place] : place);
}

void gptq_choose_scales(const struct gptq *job, float *scratch)
{
    const struct hessian *factor = job->factor;
    struct matrix weights = job->weights;
    size_t step = segment_width(factor->width, factor->group);

    if (job->encoding->code != CODE_INT4 || job->encoding->block.cols)
        return;
    for (size_t i = 0; i < weights.cols; i++)
        scratch[channel_at(factor, i - i % step, i % step)] = factor->pivots[i];
    for (size_t row = 0; row < weights.rows; row++)
        job->scales[row] = choose_row_scale(row_of(weights, row), scratch, weights.cols);
}

/* For the segment from channel `start` on. */
static void load_columns(struct matrix columns, struct matrix weights, const struct hessian *factor,
                         size_t start)
{
    if (!factor->order) {
        transpose(columns, cols_of(weights, start, columns.rows));
        return;
    }
    for (size_t j = 0; j < columns.rows; j++)
        for (size_t row = 0, channel = channel_at(factor, start, j); row < weights.rows; row++)
            row_of(columns, j)[row] = row_of(weights, row)[channel];
}

/* ---- The packed factor ---- */

enum { TILE_WORDS = GPTQ_PANEL * GPTQ_PANEL };

struct factor_packing {
    const struct hessian *factor;
    struct gemm gemm;
    float *packed;
};

/* Those below the diagonal. */
static size_t segment_tiles(size_t width, size_t group)
{
    size_t panels = divide_up(segment_width(width, group), GPTQ_PANEL);

    return panels ? triangle_size(panels - 1) : 0;
}

size_t gptq_packed_values(size_t width, struct gemm gemm)
{
    return divide_up(width, MOST_SEGMENT) * segment_tiles(width, MOST_GROUP) * TILE_WORDS /
           values_per_word(gemm);
}

/* The tile of a segment's L that carries the errors of panel `from` to the earlier panel `to`. */
static struct packed tile_of(struct factor_packing factor, size_t segment, size_t from, size_t to)
{
    size_t tiles = segment_tiles(factor.factor->width, factor.factor->group);
    size_t index = segment * tiles + triangle_size(from - 1) + to;
    size_t depth = packed_depth(factor.gemm, GPTQ_PANEL);

    return (struct packed){ factor.packed + index * GPTQ_PANEL * depth, depth };
}

/* The same tile, unpacked: it is to be transposed. */
static struct matrix unpacked_tile(struct matrix lower, size_t from, size_t to)
{
    return cols_of(rows_from(lower, from * GPTQ_PANEL, GPTQ_PANEL), to * GPTQ_PANEL, GPTQ_PANEL);
}

static void pack_tile(void *context, size_t item)
{
    const struct factor_packing *job = context;
    const struct hessian *factor = job->factor;
    size_t tiles = segment_tiles(factor->width, factor->group), segment = item / MAX(tiles, 1);
    struct triangle_place at = triangle_place_of(item - segment * tiles);
    struct matrix lower =
        hessian_segment(factor, segment * segment_width(factor->width, factor->group));
    size_t from = at.row + 1;

    if (from * GPTQ_PANEL < lower.rows)
        pack_left(job->gemm, tile_of(*job, segment, from, at.col), 0,
                  transposed(unpacked_tile(lower, from, at.col)));
}

void gptq_pack_factor(float *packed, const struct hessian *factor, struct gemm gemm,
                      unsigned threads)
{
    parallel_for(threads, segment_count(factor) * segment_tiles(factor->width, factor->group),
                 pack_tile, &(struct factor_packing){ factor, gemm, packed });
}

/* ---- Rounding a segment ---- */

/* Some rows of one segment, as they are being rounded. */
struct rounding {
    const struct gptq *job;
    size_t segment, start; /* its number, and its first channel */
    struct matrix lower;   /* its L */
    struct matrix columns; /* weights; then their errors; and once a panel is done, those packed */
    float *spare;
};

/* Adds to the targets of the columns from `first` on what the errors after them, up to `end`, ask
 * for. */
static void feed_back(const struct rounding *rounding, struct matrix targets, size_t first,
                      size_t end)
{
    size_t later = first + targets.rows;
    struct matrix strip = cols_of(rounding->lower, first, targets.rows);

    gemm_multiply(rounding->job->gemm, targets, GEMM_ADD,
                  transposed(rows_of(strip, later, end - later)),
                  as_is(rows_of(rounding->columns, later, end - later)));
}

/* For the columns from `first` on, whose targets are whole. */
static void round_and_store(const struct rounding *rounding, struct matrix targets, size_t first)
{
    const struct gptq *job = rounding->job;
    const struct hessian *factor = job->factor;
    size_t group = job->encoding->block.cols, count = targets.rows, start = rounding->start;
    size_t groups = group_count(job->encoding, factor->width);
    struct block block = { job->encoding->code, rows_of(rounding->columns, first, count), targets,
                           cols_of(rows_of(rounding->lower, first, count), first, count),
                           factor->pivots ? factor->pivots + start + first : NULL };
    float of_group[GPTQ_ROWS];

    if (group)
        choose_group_scales(&block, of_group, rounding->spare);
    round_block(&block, group ? of_group : job->scales, NULL);
    for (size_t row = 0; row < targets.cols; row++) {
        int8_t *codes = job->codes + row * factor->width;
        if (group)
            job->scales[row * groups + channel_at(factor, start, first) / group] = of_group[row];
        for (size_t j = 0; j < count; j++)
            codes[channel_at(factor, start, first + j)] = (int8_t)row_of(targets, j)[row];
    }
}

static struct packed errors_of(const struct rounding *rounding, size_t panel)
{
    struct matrix columns = rows_from(rounding->columns, panel * GPTQ_PANEL, GPTQ_PANEL);

    return (struct packed){ columns.values, packed_depth(rounding->job->gemm, columns.rows) };
}

/* Without a packed factor, the same bits come from packing a band of it at a time. */
static void feed_panel_back(const struct rounding *rounding, struct matrix targets, size_t from,
                            size_t to)
{
    enum { BAND_ROWS = 2 * MOST_GROUP * GPTQ_ROWS / GPTQ_PANEL / STRIP_ROWS * STRIP_ROWS };
    const struct gptq *job = rounding->job;
    struct factor_packing factor = { job->factor, job->gemm, job->packed_factor };
    struct packed errors = errors_of(rounding, from), band = { rounding->spare, errors.depth };

    if (factor.packed)
        multiply_packed(job->gemm, targets, GEMM_ADD, tile_of(factor, rounding->segment, from, to),
                        errors);
    for (size_t row = 0; !factor.packed && row < targets.rows; row += BAND_ROWS) {
        pack_left(job->gemm, band, 0,
                  transposed(cols_from(unpacked_tile(rounding->lower, from, to), row, BAND_ROWS)));
        multiply_packed(job->gemm, rows_from(targets, row, BAND_ROWS), GEMM_ADD, band, errors);
    }
}

static void round_panel(const struct rounding *rounding, struct matrix targets, size_t panel)
{
    const struct gptq *job = rounding->job;
    size_t group = job->encoding->block.cols, step = group ? group : GPTQ_COLUMNS;
    size_t first = panel * GPTQ_PANEL;
    struct matrix columns = rows_of(rounding->columns, first, targets.rows);
    struct packed errors = errors_of(rounding, panel);

    memcpy(targets.values, columns.values, targets.rows * targets.stride * sizeof(float));
    for (size_t from = panel + 1; from * GPTQ_PANEL < rounding->columns.rows; from++)
        feed_panel_back(rounding, targets, from, panel);
    for (size_t block = divide_up(targets.rows, step); block--;) {
        struct matrix own = rows_from(targets, block * step, step);
        feed_back(rounding, own, first + block * step, first + targets.rows);
        round_and_store(rounding, own, first + block * step);
    }
    pack_right(job->gemm, (struct packed){ targets.values, errors.depth }, 0, as_is(columns));
    memcpy(errors.words, targets.values, errors.depth * columns.stride * sizeof(float));
}

void gptq_round_segment(const struct gptq *job, size_t segment, float *scratch)
{
    size_t start = segment * segment_width(job->factor->width, job->factor->group);
    struct matrix lower = hessian_segment(job->factor, start);
    size_t rows = job->weights.rows, stride = round_up(rows, PANEL_COLS);
    size_t panels = divide_up(lower.cols, GPTQ_PANEL);
    struct matrix columns = { scratch, lower.cols, rows, stride };
    struct matrix targets = { row_of(columns, round_up(lower.cols, DEPTH_STEP)), GPTQ_PANEL, rows,
                              stride };
    struct rounding rounding = {
        job, segment, start, lower, columns, row_of(targets, targets.rows)
    };

    load_columns(columns, job->weights, job->factor, start);
    for (size_t panel = panels; panel--;)
        round_panel(&rounding, rows_from(targets, 0, columns.rows - panel * GPTQ_PANEL), panel);
}
