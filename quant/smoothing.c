#include "quant/smoothing.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "quant/channels.h"
#include "quant/layer_math.h"
#include "quant/vectorize.h"

/* GPTQ cancels the shift that SHIFT_WEIGHT is for, and leaves about this share of the other error.
 */
#define FEEDBACK_SHARE 0.6f

/* Keeps rescaled norms, weights and scales well inside FP16's range. */
#define LEAST_DIVISOR 0x1p-6f
#define MOST_DIVISOR 0x1p10f

/* A trial's channels are cut into slices, whose outputs are then added in order. DEPTH of them are
 * rounded and multiplied at a time, in bands of rows. */
enum { DEPTH = BLOCK_DEPTH, LEAST_SLICE = 2 * DEPTH, MOST_SLICES = 16, BAND_ROWS = 48 };

/* With so many threads, it is quicker to try all caps at once than only those that are needed. */
enum { MANY_THREADS = 64 };

/* Divisors are input^a / weight^b. An input channel's size is its peak or its typical value, and a
 * weight column's is its RMS. The first candidate of each goal changes nothing. */
static const struct candidate {
    enum goal goal;
    bool uses_peaks;
    float input_power, weight_power;
} candidates[] = {
    { GOAL_DYNAMIC, false, 0, 0 },         { GOAL_DYNAMIC, false, 0.35f, 0.35f },
    { GOAL_DYNAMIC, false, 0.5f, 0.5f },   { GOAL_DYNAMIC, false, 0.65f, 0.35f },
    { GOAL_DYNAMIC, false, 0.8f, 0.3f },   { GOAL_DYNAMIC, true, 0.35f, 0.35f },
    { GOAL_DYNAMIC, true, 0.5f, 0.5f },    { GOAL_STATIC, true, 0, 0 },
    { GOAL_STATIC, true, 0.5f, 0.5f },     { GOAL_STATIC, true, 0.65f, 0.35f },
    { GOAL_STATIC, true, 0.8f, 0.2f },     { GOAL_STATIC, false, 0.65f, 0.35f },
    { GOAL_WEIGHTS, false, 0, 0 },         { GOAL_WEIGHTS, false, 0.25f, 0.25f },
    { GOAL_WEIGHTS, false, 0.45f, 0.45f },
};

/* What the goals round to. Statistics serve every scheme, so these are fixed. */
static const struct encoding symmetric = { .code = CODE_INT8 },
                             asymmetric = { .code = CODE_INT8, .has_zero = true };

/* A few inputs are far larger than the rest. Clipping those can cost less than a coarser grid. */
static const float trims[] = { 0.9f, 0.8f };

/* For each goal with rounded inputs: the share of the highest peak that each step leaves. */
static const float cap_steps[] = { [GOAL_DYNAMIC] = 0.5f, [GOAL_STATIC] = 0.7f };
enum { MOST_CAP_STEPS = 8, CAP_PATIENCE = 2 };

enum {
    CANDIDATES = sizeof candidates / sizeof candidates[0],
    TRIMS = sizeof trims / sizeof trims[0]
};

struct search {
    const struct smoothing_problem *problem;
    size_t width;
    float *next;             /* the unused part of the scratch */
    struct matrix reference; /* the exact outputs */
    float *importance;       /* of each input's squared error */
    float *log_peaks, *log_typical, *log_weights;
    struct matrix divisors; /* for each trial: a row of them, and one of their inverses */
    struct matrix lanes;    /* a row of scratch for each trial that runs at once */
};

/* One measurement of the error. With GOAL_NONE it only computes the exact outputs. */
struct trial {
    const struct search *search;
    enum goal goal;
    float *divisors, *inverses;
    float kept_range, error;

    /* While it runs. */
    struct affine *grids; /* of each row of the weights, and then of the inputs */
    float *outputs;       /* of each slice */
};

static float *take(struct search *search, size_t count)
{
    float *taken = search->next;

    search->next += (count + 15) / 16 * 16;
    return taken;
}

struct range smoothed_range(const float *low, const float *high, const float *divisors,
                            size_t width)
{
    struct range range = { 0, 0 };

    for (size_t j = 0; j < width; j++) {
        range.low = smaller(divisors ? low[j] / divisors[j] : low[j], range.low);
        range.high = larger(divisors ? high[j] / divisors[j] : high[j], range.high);
    }
    return range;
}

/* ---- Multiplying as a server would ---- */

static size_t slice_width(size_t width)
{
    return MAX(round_up(divide_up(width, MOST_SLICES), LEAST_SLICE), (uint64_t)LEAST_SLICE);
}

static size_t slice_count(size_t width)
{
    return divide_up(width, slice_width(width));
}

static struct matrix outputs_of(const struct trial *trial, size_t slice)
{
    struct matrix exact = trial->search->reference;

    return matrix_of(trial->outputs + slice * exact.rows * exact.cols, exact.rows, exact.cols);
}

static void find_grid(void *context, size_t row)
{
    const struct trial *trial = context;
    struct matrix x = trial->search->problem->inputs, w = trial->search->problem->weights;
    struct range range = row < w.rows ? range_of(row_of(w, row), trial->divisors, w.cols)
                                      : range_of(row_of(x, row - w.rows), trial->inverses, x.cols);

    trial->grids[row] = grid_for(&symmetric, range, PRECISION_F32);
}

static void find_grids(struct trial *trial)
{
    const struct smoothing_problem *problem = trial->search->problem;
    size_t weights = problem->weights.rows, all = weights + problem->inputs.rows;

    parallel_for_rows(problem->threads, trial->goal == GOAL_DYNAMIC ? all : weights, find_grid,
                      trial);
    if (trial->goal != GOAL_STATIC)
        return;
    struct range range =
        smoothed_range(problem->low, problem->high, trial->divisors, trial->search->width);
    struct affine fixed = grid_for(&asymmetric, range, PRECISION_F32);

    fixed.scale *= trial->kept_range;
    for (size_t row = weights; row < all; row++)
        trial->grids[row] = fixed;
}

VECTORIZED static void lessen_errors(float *rounded, const float *exact, const float *factors,
                                     size_t n)
{
#pragma omp simd
    for (size_t j = 0; j < n; j++)
        rounded[j] = FEEDBACK_SHARE * rounded[j] + (1 - FEEDBACK_SHARE) * exact[j] * factors[j];
}

/* A band of the weights or the inputs, from that row and column on, as the trial has it. */
static struct matrix served_band(const struct trial *trial, bool is_weights, size_t row, size_t col,
                                 float *room)
{
    const struct smoothing_problem *problem = trial->search->problem;
    struct matrix whole = is_weights ? problem->weights : problem->inputs;
    struct matrix exact = cols_from(rows_from(whole, row, BAND_ROWS), col, DEPTH);
    struct matrix out = { room, exact.rows, exact.cols, DEPTH };

    if (trial->goal == GOAL_NONE)
        return exact;
    const float *factors = (is_weights ? trial->divisors : trial->inverses) + col;
    const struct affine *grids = trial->grids + (is_weights ? 0 : problem->weights.rows) + row;

    for (size_t i = 0; i < out.rows; i++) {
        multiply_each(row_of(out, i), row_of(exact, i), factors, out.cols);
        if (is_weights || trial->goal != GOAL_WEIGHTS)
            round_to_grid(CODE_INT8, row_of(out, i), out.cols, grids[i]);
        if (is_weights && problem->has_feedback)
            lessen_errors(row_of(out, i), row_of(exact, i), factors, out.cols);
    }
    return out;
}

static void multiply_slice(void *context, size_t slice)
{
    const struct trial *trial = context;
    struct gemm gemm = trial->search->problem->gemm;
    struct matrix out = outputs_of(trial, slice);
    size_t width = trial->search->width, first = slice * slice_width(width);
    _Alignas(64) float room[BAND_ROWS * DEPTH], strips[BAND_ROWS * DEPTH],
        panels[MOST_WEIGHT_ROWS * DEPTH];

    for (size_t col = first; col < MIN(first + slice_width(width), width); col += DEPTH) {
        size_t depth = packed_depth(gemm, MIN(width - col, (size_t)DEPTH));
        struct packed x = { strips, depth }, w = { panels, depth };

        for (size_t row = 0; row < out.cols; row += BAND_ROWS)
            pack_right(gemm, packed_from(w, row), 0,
                       transposed(served_band(trial, true, row, col, room)));
        for (size_t row = 0; row < out.rows; row += BAND_ROWS) {
            pack_left(gemm, x, 0, as_is(served_band(trial, false, row, col, room)));
            multiply_packed(gemm, rows_from(out, row, BAND_ROWS),
                            col == first ? GEMM_SET : GEMM_ADD, x, w);
        }
    }
}

static void add_slices(void *context, size_t row)
{
    const struct trial *trial = context;
    struct matrix sum = outputs_of(trial, 0);

    for (size_t slice = 1; slice < slice_count(trial->search->width); slice++)
        add_scaled(row_of(sum, row), row_of(outputs_of(trial, slice), row), sum.cols, 1);
}

static struct matrix find_outputs(struct trial *trial, unsigned lane)
{
    const struct search *search = trial->search;
    unsigned threads = search->problem->threads;
    size_t slices = slice_count(search->width);

    trial->outputs = row_of(search->lanes, lane);
    trial->grids = (struct affine *)outputs_of(trial, slices).values;
    if (trial->goal != GOAL_NONE)
        find_grids(trial);
    parallel_for(threads, slices, multiply_slice, trial);
    if (slices > 1)
        parallel_for_rows(threads, search->reference.rows, add_slices, trial);
    return outputs_of(trial, 0);
}

/* ---- Preparing ---- */

struct rescaling {
    struct matrix rows;
    float factor;
};

static void rescale_row(void *context, size_t row)
{
    const struct rescaling *job = context;

    scale_all(row_of(job->rows, row), job->rows.cols, job->factor);
}

static void compute_reference(const struct search *search)
{
    const struct smoothing_problem *problem = search->problem;
    struct matrix reference = search->reference;
    struct matrix exact = find_outputs(&(struct trial){ search, .goal = GOAL_NONE }, 0);

    memcpy(reference.values, exact.values, exact.rows * exact.cols * sizeof(float));
    for (size_t i = 0, begin = 0; i < problem->consumer_count;
         begin = problem->consumer_ends[i++]) {
        size_t rows = problem->consumer_ends[i] - begin;
        double energy = 0;
        for (size_t token = 0; token < reference.rows; token++)
            energy += sum_of_squares(row_of(reference, token) + begin, rows);
        problem->is_dead[i] = sqrt(energy / (double)(reference.rows * rows)) < DEAD_MAGNITUDE;
        float factor = energy > 0 ? (float)sqrt((double)reference.rows / energy) : 1;
        parallel_for_rows(problem->threads, rows, rescale_row,
                          &(struct rescaling){ rows_of(problem->weights, begin, rows), factor });
        for (size_t token = 0; token < reference.rows; token++)
            scale_all(row_of(reference, token) + begin, rows, factor);
    }
}

/* An input's error counts relative to its output; but no more than that of a usual output, when
 * its own is small. A sink token's output may be huge, and its error still counts in full. */
static void weigh_inputs(const struct search *search)
{
    size_t sinks = search->problem->sink_count, count = search->reference.rows;
    size_t first = sinks < count ? sinks : 0;
    float *importance = search->importance;
    double logs = 0;

    for (size_t token = first; token < count; token++) {
        importance[token] =
            sum_of_squares(row_of(search->reference, token), search->reference.cols) + 1e-20f;
        logs += logf(importance[token]);
    }
    float usual = (float)exp(logs / (double)(count - first));
    for (size_t token = 0; token < count; token++)
        importance[token] = token < first
                                ? search->problem->sink_weight / (float)sinks / usual
                                : 1 / (float)(count - first) / fmaxf(importance[token], usual);
}

/* Channels that are all but dead are taken for merely small, or they would get extreme divisors. */
static void take_logarithms(float *sizes, size_t width)
{
    double sum = 0;
    size_t live = 0;

    for (size_t j = 0; j < width; j++) {
        sizes[j] = logf(sizes[j]);
        sum += isfinite(sizes[j]) ? sizes[j] : 0;
        live += isfinite(sizes[j]) != 0;
    }
    float least = live ? (float)(sum / (double)live) - logf(64) : 0;
    for (size_t j = 0; j < width; j++)
        sizes[j] = isfinite(sizes[j]) ? fmaxf(sizes[j], least) : least;
}

static void size_channels(const struct search *search)
{
    const struct smoothing_problem *problem = search->problem;

    column_norms(search->log_weights, problem->weights, problem->threads);
    for (size_t j = 0; j < search->width; j++) {
        search->log_peaks[j] = fmaxf(-problem->low[j], problem->high[j]);
        search->log_typical[j] = problem->typical[j];
    }
    take_logarithms(search->log_weights, search->width);
    take_logarithms(search->log_peaks, search->width);
    take_logarithms(search->log_typical, search->width);
}

/* Gives tied channels the mean of their values. */
static void tie_channels(float *values, size_t width, size_t run_width, size_t tied_runs)
{
    if (tied_runs < 2)
        return;
    for (size_t group = 0; group < width; group += run_width * tied_runs)
        for (float *first = values + group; first < values + group + run_width; first++) {
            float sum = 0;
            for (size_t run = 0; run < tied_runs; run++)
                sum += first[run * run_width];
            for (size_t run = 0; run < tied_runs; run++)
                first[run * run_width] = sum / (float)tied_runs;
        }
}

/* Their geometric mean is 1, bounds aside. */
static void make_divisors(const struct search *search, const struct candidate *candidate,
                          float *divisors)
{
    const float *log_inputs = candidate->uses_peaks ? search->log_peaks : search->log_typical;
    double sum = 0;

    for (size_t j = 0; j < search->width; j++) {
        divisors[j] = candidate->input_power * log_inputs[j] -
                      candidate->weight_power * search->log_weights[j];
        sum += divisors[j];
    }
    tie_channels(divisors, search->width, search->problem->run_width, search->problem->tied_runs);
    float mean = (float)(sum / (double)search->width);
    for (size_t j = 0; j < search->width; j++)
        divisors[j] = smaller(larger(expf(divisors[j] - mean), LEAST_DIVISOR), MOST_DIVISOR);
}

/* ---- Searching ---- */

static float relative_error(const struct search *search, struct matrix out)
{
    float shift[MOST_WEIGHT_ROWS] = { 0 };
    struct matrix exact = search->reference;
    double error = 0, energy = DBL_MIN, shift_importance = DBL_MIN;

    for (size_t row = 0; row < out.rows; row++) {
        float importance = search->importance[row];
        add_scaled(row_of(out, row), row_of(exact, row), out.cols, -1);
        error += importance * sum_of_squares(row_of(out, row), out.cols);
        if (row >= search->problem->sink_count || search->problem->sink_count == out.rows) {
            energy += importance * sum_of_squares(row_of(exact, row), out.cols);
            add_scaled(shift, row_of(out, row), out.cols, importance);
            shift_importance += importance;
        }
    }
    if (!search->problem->has_feedback)
        error += SHIFT_WEIGHT * sum_of_squares(shift, out.cols) / shift_importance;
    return (float)sqrt(error / energy);
}

static void run_trial(void *context, size_t index, unsigned lane)
{
    struct trial *trial = (struct trial *)context + index;

    for (size_t j = 0; j < trial->search->width; j++)
        trial->inverses[j] = 1 / trial->divisors[j];
    trial->error = relative_error(trial->search, find_outputs(trial, lane));
}

static void run_trials(const struct search *search, struct trial *trials, size_t count)
{
    parallel_for_lanes(search->problem->threads, search->lanes.rows, count, run_trial, trials);
}

/* Its divisors are yet to be filled in. */
static struct trial trial_at(const struct search *search, size_t index, enum goal goal)
{
    return (struct trial){ search, goal, row_of(search->divisors, 2 * index),
                           row_of(search->divisors, 2 * index + 1), .kept_range = 1 };
}

static void adopt(struct smoothing_result *result, const struct trial *trial)
{
    result->smoothed_error = trial->error;
    result->kept_range = trial->kept_range;
    memcpy(result->divisors, trial->divisors, trial->search->width * sizeof(float));
}

static bool is_plain(const struct candidate *candidate)
{
    return candidate->input_power == 0;
}

struct contest {
    const struct candidate *candidates[CANDIDATES];
    struct trial trials[CANDIDATES];
    size_t count;
};

static void prepare_candidate(void *context, size_t index)
{
    const struct contest *contest = context;
    const struct trial *trial = &contest->trials[index];

    make_divisors(trial->search, contest->candidates[index], trial->divisors);
}

static void try_candidates(const struct search *search, struct smoothing_result *results)
{
    struct contest contest = { 0 };

    for (const struct candidate *row = candidates; row < candidates + CANDIDATES; row++)
        if (results[row->goal].divisors && (!search->problem->is_fixed || is_plain(row))) {
            contest.candidates[contest.count] = row;
            contest.trials[contest.count] = trial_at(search, contest.count, row->goal);
            contest.count++;
        }
    parallel_for(search->problem->threads, contest.count, prepare_candidate, &contest);
    run_trials(search, contest.trials, contest.count);
    for (size_t i = 0; i < contest.count; i++) {
        const struct trial *trial = &contest.trials[i];
        struct smoothing_result *result = &results[trial->goal];
        if (is_plain(contest.candidates[i]))
            result->plain_error = trial->error;
        if (is_plain(contest.candidates[i]) || trial->error < result->smoothed_error)
            adopt(result, trial);
    }
}

/* Raises the divisors of the channels whose peaks are over a share of the highest. */
static void cap_peaks(const struct search *search, float *divisors, float share)
{
    const struct smoothing_problem *problem = search->problem;
    struct range range = smoothed_range(problem->low, problem->high, divisors, search->width);
    float cap = share * range_magnitude(range);

    for (size_t j = 0; j < search->width; j++)
        divisors[j] = logf(larger(larger(-problem->low[j], problem->high[j]) / cap, divisors[j]));
    tie_channels(divisors, search->width, problem->run_width, problem->tied_runs);
    for (size_t j = 0; j < search->width; j++)
        divisors[j] = smaller(expf(divisors[j]), MOST_DIVISOR);
}

/* One power for all channels cannot flatten a few huge ones without harm to the others. */
static void try_caps(const struct search *search, enum goal goal, struct smoothing_result *result)
{
    struct trial trials[MOST_CAP_STEPS];
    size_t tried = 0, due = CAP_PATIENCE;

    for (size_t step = 0; step < due; step++) {
        if (step == tried) {
            tried = search->problem->threads < MANY_THREADS ? due : MOST_CAP_STEPS;
            for (size_t i = step; i < tried; i++) {
                trials[i] = trial_at(search, i, goal);
                memcpy(trials[i].divisors, i ? trials[i - 1].divisors : result->divisors,
                       search->width * sizeof(float));
                cap_peaks(search, trials[i].divisors, cap_steps[goal]);
            }
            run_trials(search, trials + step, tried - step);
        }
        if (trials[step].error < result->smoothed_error) {
            adopt(result, &trials[step]);
            due = MIN(step + 1 + CAP_PATIENCE, (size_t)MOST_CAP_STEPS);
        }
    }
}

static void trim_range(const struct search *search, struct smoothing_result *result)
{
    struct trial trials[TRIMS];

    for (size_t i = 0; i < TRIMS; i++) {
        trials[i] = trial_at(search, i, GOAL_STATIC);
        trials[i].kept_range = trims[i];
        memcpy(trials[i].divisors, result->divisors, search->width * sizeof(float));
    }
    run_trials(search, trials, TRIMS);
    for (size_t i = 0; i < TRIMS && trials[i].error < result->smoothed_error; i++)
        adopt(result, &trials[i]);
}

/* A slice's outputs, and room for the grids. */
static size_t slice_values(size_t inputs, size_t weight_rows)
{
    return round_up(inputs * weight_rows + 2 * (inputs + weight_rows), 16);
}

/* The slices of all trials that run at once: enough to keep the threads busy. */
static size_t slices_at_once(size_t width, unsigned threads)
{
    return MIN(divide_up(width, LEAST_SLICE), (uint64_t)MOST_SLICES) + 2 * (size_t)threads;
}

size_t smoothing_scratch(size_t inputs, size_t weight_rows, size_t width, unsigned threads)
{
    enum { VECTORS = 3 + 2 * CANDIDATES, PADDING = 8 * 16 };

    return inputs * (weight_rows + 1) + VECTORS * width + PADDING +
           slices_at_once(width, threads) * slice_values(inputs, weight_rows);
}

static bool has_live_consumer(const struct smoothing_problem *problem)
{
    for (size_t i = 0; i < problem->consumer_count; i++)
        if (!problem->is_dead[i])
            return true;
    return false;
}

static bool has_finite_errors(const struct smoothing_result *results)
{
    for (enum goal goal = 0; goal < GOAL_COUNT; goal++)
        if (!isfinite(results[goal].plain_error) || !isfinite(results[goal].smoothed_error))
            return false;
    return true;
}

bool smoothing_search(const struct smoothing_problem *problem,
                      struct smoothing_result results[GOAL_COUNT])
{
    size_t inputs = problem->inputs.rows, width = problem->inputs.cols;
    size_t lane_values = slice_count(width) * slice_values(inputs, problem->weights.rows);
    size_t lanes =
        MIN(slices_at_once(width, problem->threads) / slice_count(width), problem->threads);
    struct search search = { .problem = problem, .width = width, .next = problem->scratch };

    search.lanes = matrix_of(take(&search, lanes * lane_values), lanes, lane_values);
    search.reference =
        matrix_of(take(&search, inputs * problem->weights.rows), inputs, problem->weights.rows);
    search.importance = take(&search, inputs);
    search.log_peaks = take(&search, width);
    search.log_typical = take(&search, width);
    search.log_weights = take(&search, width);
    search.divisors =
        matrix_of(take(&search, width * 2 * CANDIDATES), (size_t)2 * CANDIDATES, width);

    compute_reference(&search);
    if (!has_live_consumer(problem))
        return false;
    weigh_inputs(&search);
    size_channels(&search);
    try_candidates(&search, results);
    for (enum goal goal = 0; goal < GOAL_WEIGHTS; goal++)
        if (results[goal].divisors && !problem->is_fixed)
            try_caps(&search, goal, &results[goal]);
    if (problem->may_trim && results[GOAL_STATIC].divisors)
        trim_range(&search, &results[GOAL_STATIC]);
    return has_finite_errors(results);
}
