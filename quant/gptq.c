#include "quant/gptq.h"

#include <math.h>
#include <string.h>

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
    size_t rows = block->targets.cols, size = block->targets.rows * rows;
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

/* `scratch` is as wide as the weights. */
static void choose_row_scales(struct matrix weights, const struct hessian *factor, float *scales,
                              float *scratch)
{
    size_t step = segment_width(factor->width, factor->group);

    for (size_t i = 0; i < weights.cols; i++)
        scratch[channel_at(factor, i - i % step, i % step)] = factor->pivots[i];
    for (size_t row = 0; row < weights.rows; row++)
        scales[row] = choose_row_scale(row_of(weights, row), scratch, weights.cols);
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

/* Columns `first` to `end` of the segment from channel `start` on. Its targets follow `columns`. */
static struct block block_of(enum code code, struct matrix columns, const struct hessian *factor,
                             size_t start, size_t first, size_t end)
{
    struct matrix strip = cols_of(hessian_segment(factor, start), first, end - first);
    size_t later = columns.rows - end;
    struct block block = { code, rows_of(columns, first, strip.cols),
                           matrix_of(row_of(columns, columns.rows), strip.cols, columns.cols),
                           rows_of(strip, first, strip.cols),
                           factor->pivots ? factor->pivots + start + first : NULL };

    memcpy(block.targets.values, block.weights.values, strip.cols * columns.cols * sizeof(float));
    if (later)
        add_column_products(block.targets, rows_of(strip, end, later),
                            rows_of(columns, end, later));
    return block;
}

static void round_segment(const struct encoding *encoding, struct matrix weights,
                          const struct hessian *factor, size_t start, float *scales, int8_t *codes,
                          float *scratch)
{
    size_t group = encoding->block.cols, step = group ? group : GPTQ_COLUMNS;
    size_t groups = group_count(encoding, weights.cols);
    struct matrix columns = matrix_of(scratch, hessian_segment(factor, start).cols, weights.rows);
    float of_group[GPTQ_ROWS];

    load_columns(columns, weights, factor, start);
    for (size_t end = columns.rows, first; end; end = first) {
        first = (end - 1) / step * step;
        struct block block = block_of(encoding->code, columns, factor, start, first, end);

        if (group)
            choose_group_scales(&block, of_group, row_of(block.targets, block.targets.rows));
        round_block(&block, group ? of_group : scales, NULL);
        for (size_t row = 0; row < weights.rows; row++) {
            if (group)
                scales[row * groups + channel_at(factor, start, first) / group] = of_group[row];
            for (size_t j = first; j < end; j++)
                codes[row * weights.cols + channel_at(factor, start, j)] =
                    (int8_t)row_of(block.targets, j - first)[row];
        }
    }
}

void gptq_round(const struct encoding *encoding, struct matrix weights,
                const struct hessian *factor, float *scales, int8_t *codes, float *scratch)
{
    size_t step = segment_width(factor->width, factor->group);

    if (encoding->code == CODE_INT4 && !encoding->block.cols)
        choose_row_scales(weights, factor, scales, scratch);
    for (size_t start = 0; start < weights.cols; start += step)
        round_segment(encoding, weights, factor, start, scales, codes, scratch);
}
