#include "src/calibrate/smooth.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "quant/channels.h"
#include "quant/floats.h"
#include "quant/layer_math.h"
#include "src/model/products.h"

enum { KEPT_SINKS = 64, KEPT_OTHERS = 256, KEPT_TOKENS = KEPT_SINKS + KEPT_OTHERS };

/* The rows of an input's statistics. */
enum { ROW_LOW, ROW_HIGH, ROW_FOURTH_POWERS, ROW_SINKS, ROW_OTHERS = ROW_SINKS + KEPT_SINKS };

/* Rows of weights that stand for all of an input's consumers. An expert has few tokens to
 * share the cost of its search, and one consumer. */
enum { SAMPLED_ROWS = MOST_WEIGHT_ROWS, SAMPLED_EXPERT_ROWS = 128, MAX_SAMPLED_CONSUMERS = 16 };

enum { MIXED_COLUMNS = 64 };

struct weight_rows {
    const struct basis *basis;
    struct matrix rows;
    struct rotation mixing; /* of those rows, if the consumer's will be rotated; else of width 0 */
    const struct module *consumers[MAX_SAMPLED_CONSUMERS];
    float mixing_storage[2 * SAMPLED_ROWS];
    size_t ends[MAX_SAMPLED_CONSUMERS], count;
    bool is_dead[MAX_SAMPLED_CONSUMERS];
};

size_t input_stats_values(size_t width)
{
    return (ROW_SINKS + KEPT_TOKENS) * width;
}

static struct matrix rows_of_stats(struct input_stats *stats, size_t width)
{
    if (!stats->values) {
        stats->values = allocate_floats(input_stats_values(width));
        memset(stats->values, 0, ROW_SINKS * width * sizeof(float));
    }
    return matrix_of(stats->values, ROW_SINKS + KEPT_TOKENS, width);
}

/* Reservoir sampling: the n-th token takes a random one of n slots, if that is a kept one. */
static size_t slot_for(size_t *seen, size_t kept)
{
    uint64_t n = (*seen)++;
    return n < kept ? n : XXH3_64bits(&n, sizeof n) % (n + 1);
}

struct keeping {
    struct matrix kept, x;
    size_t sources[KEPT_TOKENS]; /* for each slot: 1 + the row of x that ends up there */
};

static void keep_token(void *context, size_t slot)
{
    const struct keeping *job = context;

    if (job->sources[slot])
        memcpy(row_of(job->kept, slot), row_of(job->x, job->sources[slot] - 1),
               job->x.cols * sizeof(float));
}

void input_stats_add(struct input_stats *stats, const struct pass *pass, struct matrix x,
                     const float *weights, const bool *is_sink)
{
    struct matrix all = rows_of_stats(stats, x.cols);
    struct channel_figures figures = { row_of(all, ROW_LOW), row_of(all, ROW_HIGH),
                                       row_of(all, ROW_FOURTH_POWERS) };
    float *scratch = allocate_floats(x.rows);
    struct keeping keeping = { rows_of(all, ROW_SINKS, KEPT_TOKENS), .x = x };

    stats->has_nan |= !channels_add(figures, x, weights, scratch, pass->team.size);
    free(scratch);
    for (size_t row = 0; row < x.rows; row++) {
        bool is_first = is_sink[pass->tokens[row]];
        size_t kept = is_first ? KEPT_SINKS : KEPT_OTHERS;
        size_t slot = slot_for(is_first ? &stats->sinks : &stats->others, kept);
        if (slot < kept)
            keeping.sources[(is_first ? 0 : KEPT_SINKS) + slot] = 1 + row;
    }
    parallel_for_rows(pass->team.size, KEPT_TOKENS, keep_token, &keeping);
}

void input_stats_free(struct input_stats *stats)
{
    free(stats->values);
    *stats = (struct input_stats){ 0 };
}

static void describe_inputs(struct smoothing_problem *problem, struct input_stats *stats,
                            size_t width)
{
    struct matrix all = rows_of_stats(stats, width);
    size_t sinks = MIN(stats->sinks, (size_t)KEPT_SINKS),
           others = MIN(stats->others, (size_t)KEPT_OTHERS);
    float *typical = row_of(all, ROW_FOURTH_POWERS);

    memmove(row_of(all, ROW_OTHERS - sinks), row_of(all, ROW_SINKS),
            sinks * all.cols * sizeof(float));
    for (size_t j = 0; j < all.cols; j++)
        typical[j] = sqrtf(sqrtf(typical[j]));
    problem->inputs = rows_of(all, ROW_OTHERS - sinks, sinks + others);
    problem->sink_count = sinks;
    problem->sink_weight =
        stats->weigher.sink_weight * (float)stats->sinks / (float)MAX(stats->others, 1);
    problem->low = row_of(all, ROW_LOW);
    problem->high = row_of(all, ROW_HIGH);
    problem->typical = typical;
}

double search_products(const struct linear_input *input)
{
    enum { TRIALS = 24, EXPERT_TRIALS = 14 };
    double rows = input->is_routed ? EXPERT_TRIALS * SAMPLED_EXPERT_ROWS : TRIALS * SAMPLED_ROWS;

    return rows * KEPT_TOKENS * (double)input->width;
}

size_t search_values_per_thread(void)
{
    return smoothing_scratch(KEPT_TOKENS, SAMPLED_ROWS, 0, 1) -
           smoothing_scratch(KEPT_TOKENS, SAMPLED_ROWS, 0, 0);
}

size_t search_pool_values(size_t width, unsigned threads)
{
    return round_up(GOAL_COUNT * width, 16) + round_up(SAMPLED_ROWS * width, 16) +
           smoothing_scratch(KEPT_TOKENS, SAMPLED_ROWS, width, threads);
}

static void choose_rows(struct weight_rows *sample, const struct linear_input *input, float *values)
{
    size_t rows = 0, most = input->is_routed ? SAMPLED_EXPERT_ROWS : SAMPLED_ROWS;

    sample->count = MIN(input->consumer_count, (size_t)MAX_SAMPLED_CONSUMERS);
    for (size_t i = 0; i < sample->count; i++) {
        /* An odd step, so that the gates and ups of experts both have their turn. */
        size_t step = input->consumer_count / sample->count;
        sample->consumers[i] = input->consumers[i * (step - (step % 2 == 0))];
        rows += MIN(sample->consumers[i]->linear->rows, most / sample->count);
        sample->ends[i] = rows;
    }
    sample->rows = matrix_of(values, rows, input->width);
}

/* out = the sum of some rows, with random signs. */
static int sum_rows(struct worker *worker, const struct linear *linear, uint64_t first,
                    uint64_t end, float *out)
{
    memset(out, 0, linear->cols * sizeof *out);
    reader_expect(&worker->reader, linear->tensor, (linear->first_row + first) * linear->cols,
                  (end - first) * linear->cols);
    for (uint64_t row = first; row < end; row++) {
        if (reader_read_at(&worker->reader, linear->tensor,
                           (linear->first_row + row) * linear->cols, worker->scratch, linear->cols,
                           &worker->err))
            return -1;
        add_scaled(out, worker->scratch, linear->cols, XXH3_64bits(&row, sizeof row) % 2 ? 1 : -1);
    }
    scale_all(out, linear->cols, 1 / sqrtf((float)(end - first)));
    return 0;
}

static int read_sampled_row(void *context, struct worker *worker, size_t item)
{
    const struct weight_rows *sample = context;
    size_t consumer = 0;

    while (item >= sample->ends[consumer])
        consumer++;
    const struct linear *linear = sample->consumers[consumer]->linear;
    size_t begin = consumer ? sample->ends[consumer - 1] : 0,
           count = sample->ends[consumer] - begin;
    /* One from each stretch of rows; not always its first, or heads would line up with them. */
    uint64_t first = (item - begin) * linear->rows / count,
             end = (item - begin + 1) * linear->rows / count;
    if (!sample->mixing.width) {
        first += item * 7919 % (linear->rows / count);
        end = first + 1;
    }
    float *out = row_of(sample->rows, item);
    if (sum_rows(worker, linear, first, end, out))
        return -1;
    basis_apply(sample->basis, out, linear->cols, worker->scratch);
    return 0;
}

static int mix_columns(void *context, struct worker *worker, size_t item)
{
    const struct weight_rows *sample = context;
    size_t first = item * MIXED_COLUMNS;

    rotate_columns(
        &sample->mixing,
        cols_of(sample->rows, first, MIN(sample->rows.cols - first, (size_t)MIXED_COLUMNS)),
        worker->scratch);
    return 0;
}

/* Rotating a linear's outputs spreads its rare huge weights over every row, where they then set the
 * scale. So for such a linear the sample is of sums that hold every row, and is rotated too. */
static int read_sample(struct weight_rows *sample, const struct rotations *rotations,
                       const struct team *team, struct error *err)
{
    bool is_rotated = sample->count == 1 && sample->consumers[0]->part->writes == SPACE_STREAM &&
                      rotation_of(rotations, SPACE_STREAM);

    if (is_rotated)
        sample->mixing = rotation_make(sample->rows.rows, 0, sample->mixing_storage);
    if (team_run(team, sample->rows.rows, read_sampled_row, sample, err))
        return -1;
    if (!is_rotated)
        return 0;
    return team_run(team, divide_up(sample->rows.cols, MIXED_COLUMNS), mix_columns, sample, err);
}

static float nearest_bf16(float value)
{
    return bf16_to_f32(f32_to_bf16(value));
}

/* Moves each divisor a little, so that the norm's new weight is exactly a BF16 number, and so an
 * FP16 one: rounding it later would be an error that no consumer makes up for. */
static int snap_to_norm(const struct module *norm, const struct basis *basis, struct worker *worker,
                        struct matrix divisors, struct error *err)
{
    float *weights = worker->scratch;

    for (size_t j = 0; j < divisors.cols; j++)
        weights[j] = 1;
    if (!basis->absorbed && read_norm(&worker->reader, norm, weights, err))
        return -1;
    for (size_t goal = 0; goal < divisors.rows; goal++)
        for (size_t j = 0; j < divisors.cols; j++) {
            float *divisor = row_of(divisors, goal) + j;
            float factor = nearest_bf16(weights[j] / *divisor);
            factor = nearest_bf16(factor - norm->offset) + norm->offset;
            if (isnormal(factor))
                *divisor = weights[j] / factor;
            else if (norm->offset != 0) /* too small beside the offset */
                *divisor = 1;
        }
    return 0;
}

/* Inputs that are all but zero would give a static scale that no dtype holds. */
static struct range live_range(const struct smoothing_problem *problem, const float *divisors)
{
    struct range range =
        smoothed_range(problem->low, problem->high, divisors, problem->inputs.cols);
    return range_magnitude(range) < DEAD_MAGNITUDE ? (struct range){ 0, 0 } : range;
}

static void summarize(struct input_summary *summary, const struct smoothing_problem *problem,
                      const struct smoothing_result *results)
{
    for (enum goal goal = 0; goal < GOAL_COUNT; goal++) {
        summary->plain[goal] =
            (struct outcome){ live_range(problem, NULL), results[goal].plain_error };
        struct range range = live_range(problem, results[goal].divisors);
        range.low *= results[goal].kept_range;
        range.high *= results[goal].kept_range;
        summary->smoothed[goal] = (struct outcome){ range, results[goal].smoothed_error };
    }
}

static void leave_unsmoothed(const struct linear_input *input, struct matrix divisors,
                             struct smoothing_result *results)
{
    for (size_t i = 0; i < divisors.rows * divisors.cols; i++)
        divisors.values[i] = 1;
    for (enum goal goal = 0; goal < GOAL_COUNT; goal++)
        results[goal] =
            (struct smoothing_result){ .divisors = row_of(divisors, goal), .kept_range = 1 };
    if (input->is_routed)
        results[GOAL_STATIC].divisors = NULL; /* no server has static experts */
}

/* A static layer may hold its bias as an integer, in steps of its two scales. A dead one's are so
 * small that the bias, which is all of its output, would not fit. */
static void mark_dead_biases(const struct weight_rows *sample, struct smoothing_result *fixed)
{
    for (size_t i = 0; i < sample->count; i++)
        if (sample->is_dead[i] && sample->consumers[i]->bias)
            fixed->plain_error = fixed->smoothed_error = 1;
}

static int search_with_weights(const struct linear_input *input, const struct rotations *rotations,
                               const struct basis *basis, struct smoothing_problem problem,
                               const struct team *team, float *scratch,
                               struct smoothing_result *results, struct search_result *found,
                               struct error *err)
{
    struct weight_rows sample = { .basis = basis };

    choose_rows(&sample, input, scratch);
    if (read_sample(&sample, rotations, team, err))
        return -1;
    size_t run_width = input->map.period - input->map.skip;
    problem.weights = sample.rows;
    problem.consumer_ends = sample.ends;
    problem.consumer_count = sample.count;
    problem.is_dead = sample.is_dead;
    problem.run_width = run_width;
    problem.tied_runs = input->map.stride / run_width;
    /* After a norm the extremes are common values, and before down_proj they matter too much. */
    problem.may_trim = input->space == SPACE_VALUES;
    problem.scratch = scratch + round_up(SAMPLED_ROWS * input->width, 16);
    found->is_searched = smoothing_search(&problem, results);
    if (!found->is_searched)
        leave_unsmoothed(input, found->divisors, results);
    mark_dead_biases(&sample, &results[GOAL_STATIC]);
    return 0;
}

int search_divisors(const struct linear_input *input, struct input_stats *stats,
                    const struct rotations *rotations, const struct pass *pass,
                    struct search_result *result, struct error *err)
{
    const struct team *team = &pass->team;
    float *scratch = pass->pool + round_up(GOAL_COUNT * input->width, 16);
    size_t tokens = stats->sinks + stats->others;
    bool is_starved = input->is_routed && tokens < LEAST_EXPERT_TOKENS;
    struct smoothing_result results[GOAL_COUNT];
    struct smoothing_problem problem = { .is_fixed = !input->producer,
                                         .has_feedback = rotations != NULL,
                                         .gemm = pass->gemm,
                                         .threads = pass->is_in_wave
                                                        ? MIN(team->size, (unsigned)SEARCH_HELPERS)
                                                        : team->size };
    struct basis basis;

    assert(search_pool_values(input->width, problem.threads) <= pass->pool_size);
    result->divisors = matrix_of(pass->pool, GOAL_COUNT, input->width);
    result->is_searched = false;
    leave_unsmoothed(input, result->divisors, results);
    describe_inputs(&problem, stats, input->width);

    int status = basis_open(&basis, rotations, input, &team_worker(team)->reader, err);
    if (!status && !is_starved)
        status = search_with_weights(input, rotations, &basis, problem, team, scratch, results,
                                     result, err);
    if (!status && is_normed(input) && result->is_searched)
        status = snap_to_norm(input->producer, &basis, team_worker(team), result->divisors, err);
    summarize(&result->summary, &problem, results);
    result->summary.tokens = (float)tokens;
    basis_close(&basis);
    input_stats_free(stats);
    return status;
}
