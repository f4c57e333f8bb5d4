#include "quant/smoothing.h"

#include <float.h>
#include <math.h>
#include <omp.h>
#include <string.h>

#include "quant/channels.h"
#include "quant/layer_math.h"

/* GPTQ cancels the shift that SHIFT_WEIGHT is for, and leaves about this share of the other error.
 */
#define FEEDBACK_SHARE 0.6f

/* Keeps rescaled norms, weights and scales well inside FP16's range. */
#define LEAST_DIVISOR 0x1p-6f
#define MOST_DIVISOR 0x1p10f

enum {
    DEPTH = 512, /* channels rounded and multiplied at a time */
    REFERENCE_TILE = 64,
};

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
    struct matrix divisors; /* for each candidate: a row of them, and one of their inverses */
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
        range.low = fminf(range.low, divisors ? low[j] / divisors[j] : low[j]);
        range.high = fmaxf(range.high, divisors ? high[j] / divisors[j] : high[j]);
    }
    return range;
}

static void compute_reference(const struct search *search)
{
    const struct smoothing_problem *problem = search->problem;
    struct matrix reference = search->reference;

#pragma omp parallel for num_threads(problem->threads)
    for (size_t first = 0; first < reference.rows; first += REFERENCE_TILE) {
        size_t rows =
            reference.rows - first < REFERENCE_TILE ? reference.rows - first : REFERENCE_TILE;
        multiply_transposed(rows_of(reference, first, rows), rows_of(problem->inputs, first, rows),
                            problem->weights, false);
    }
    for (size_t i = 0, begin = 0; i < problem->consumer_count;
         begin = problem->consumer_ends[i++]) {
        size_t rows = problem->consumer_ends[i] - begin;
        double energy = 0;
        for (size_t token = 0; token < reference.rows; token++)
            energy += sum_of_squares(row_of(reference, token) + begin, rows);
        problem->is_dead[i] = sqrt(energy / (double)(reference.rows * rows)) < DEAD_MAGNITUDE;
        float factor = energy > 0 ? (float)sqrt((double)reference.rows / energy) : 1;
        scale_all(row_of(problem->weights, begin), rows * search->width, factor);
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
        divisors[j] = fminf(fmaxf(expf(divisors[j] - mean), LEAST_DIVISOR), MOST_DIVISOR);
}

static size_t thread_values(size_t inputs, size_t weight_rows)
{
    return ((inputs + weight_rows) * (DEPTH + 2) + inputs * weight_rows + 15) / 16 * 16;
}

/* out = some columns of x * factors, each row rounded on its grid if there are grids. */
static void round_columns(struct matrix out, struct matrix x, size_t first, const float *factors,
                          const struct affine *grids)
{
    for (size_t row = 0; row < x.rows; row++) {
        multiply_each(row_of(out, row), row_of(x, row) + first, factors + first, out.cols);
        if (grids)
            round_to_grid(CODE_INT8, row_of(out, row), out.cols, grids[row]);
    }
}

static void lessen_errors(struct matrix rounded, struct matrix x, size_t first,
                          const float *factors)
{
    for (size_t row = 0; row < x.rows; row++) {
        const float *exact = row_of(x, row) + first;
        float *out = row_of(rounded, row);
        for (size_t j = 0; j < rounded.cols; j++)
            out[j] = FEEDBACK_SHARE * out[j] + (1 - FEEDBACK_SHARE) * exact[j] * factors[first + j];
    }
}

/* `shift` is scratch, as wide as the outputs. */
static float relative_error(const struct search *search, struct matrix out, float *shift)
{
    struct matrix exact = search->reference;
    double error = 0, energy = DBL_MIN, shift_importance = DBL_MIN;

    memset(shift, 0, out.cols * sizeof *shift);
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

/* Rounds both sides as a server would, and compares the outputs with the exact ones. */
static float measure(const struct search *search, enum goal goal, const float *divisors,
                     const float *inverses, float kept_range, float *scratch)
{
    const struct smoothing_problem *problem = search->problem;
    struct matrix x = problem->inputs, w = problem->weights;
    struct matrix out = matrix_of(scratch + (x.rows + w.rows) * DEPTH, x.rows, w.rows);
    struct affine *x_grids = (struct affine *)row_of(out, out.rows), *w_grids = x_grids + x.rows;
    struct affine fixed = grid_for(
        &asymmetric, smoothed_range(problem->low, problem->high, divisors, x.cols), PRECISION_F32);

    fixed.scale *= kept_range;
    for (size_t row = 0; row < x.rows; row++)
        x_grids[row] =
            goal == GOAL_DYNAMIC
                ? grid_for(&symmetric, range_of(row_of(x, row), inverses, x.cols), PRECISION_F32)
                : fixed;
    for (size_t row = 0; row < w.rows; row++)
        w_grids[row] =
            grid_for(&symmetric, range_of(row_of(w, row), divisors, w.cols), PRECISION_F32);
    for (size_t first = 0; first < x.cols; first += DEPTH) {
        size_t depth = x.cols - first < DEPTH ? x.cols - first : DEPTH;
        struct matrix x_part = matrix_of(scratch, x.rows, depth);
        struct matrix w_part = matrix_of(scratch + x.rows * DEPTH, w.rows, depth);
        round_columns(x_part, x, first, inverses, goal == GOAL_WEIGHTS ? NULL : x_grids);
        round_columns(w_part, w, first, divisors, w_grids);
        if (problem->has_feedback)
            lessen_errors(w_part, w, first, divisors);
        multiply_transposed(out, x_part, w_part, first > 0);
    }
    return relative_error(search, out, scratch);
}

/* For those in the row of that candidate. */
static float try_divisors(const struct search *search, size_t index, enum goal goal, float *scratch)
{
    float *divisors = row_of(search->divisors, 2 * index),
          *inverses = row_of(search->divisors, 2 * index + 1);

    for (size_t j = 0; j < search->width; j++)
        inverses[j] = 1 / divisors[j];
    return measure(search, goal, divisors, inverses, 1, scratch);
}

static float try_candidate(const struct search *search, size_t index, float *scratch)
{
    make_divisors(search, &candidates[index], row_of(search->divisors, 2 * index));
    return try_divisors(search, index, candidates[index].goal, scratch);
}

static bool is_plain(size_t candidate)
{
    return candidates[candidate].input_power == 0;
}

static void choose(const struct search *search, const float *errors,
                   struct smoothing_result *results)
{
    for (size_t i = 0; i < CANDIDATES; i++) {
        struct smoothing_result *result = &results[candidates[i].goal];
        if (!result->divisors || !(is_plain(i) || errors[i] < result->smoothed_error))
            continue;
        if (is_plain(i))
            result->plain_error = errors[i];
        result->smoothed_error = errors[i];
        memcpy(result->divisors, row_of(search->divisors, 2 * i), search->width * sizeof(float));
    }
}

/* Raises the divisors of the channels whose peaks are over a share of the highest. */
static void cap_peaks(const struct search *search, float *divisors, float share)
{
    const struct smoothing_problem *problem = search->problem;
    struct range range = smoothed_range(problem->low, problem->high, divisors, search->width);
    float cap = share * range_magnitude(range);

    for (size_t j = 0; j < search->width; j++)
        divisors[j] = logf(fmaxf(divisors[j], fmaxf(-problem->low[j], problem->high[j]) / cap));
    tie_channels(divisors, search->width, problem->run_width, problem->tied_runs);
    for (size_t j = 0; j < search->width; j++)
        divisors[j] = fminf(expf(divisors[j]), MOST_DIVISOR);
}

/* One power for all channels cannot flatten a few huge ones without harm to the others. */
static void try_caps(const struct search *search, enum goal goal, struct smoothing_result *result,
                     float *scratch)
{
    float *divisors = row_of(search->divisors, 2 * (size_t)goal);

    memcpy(divisors, result->divisors, search->width * sizeof(float));
    for (int step = 1, best = 0; step <= MOST_CAP_STEPS && step <= best + CAP_PATIENCE; step++) {
        cap_peaks(search, divisors, cap_steps[goal]);
        float error = try_divisors(search, goal, goal, scratch);
        if (!(error < result->smoothed_error))
            continue;
        best = step;
        result->smoothed_error = error;
        memcpy(result->divisors, divisors, search->width * sizeof(float));
    }
}

static void trim_range(const struct search *search, struct smoothing_result *result,
                       float *thread_scratch, size_t per_thread)
{
    float *inverses = row_of(search->divisors, 0), errors[TRIMS];

    for (size_t j = 0; j < search->width; j++)
        inverses[j] = 1 / result->divisors[j];
#pragma omp parallel for num_threads(search->problem->threads)
    for (size_t i = 0; i < TRIMS; i++)
        errors[i] = measure(search, GOAL_STATIC, result->divisors, inverses, trims[i],
                            thread_scratch + omp_get_thread_num() * per_thread);
    for (size_t i = 0; i < TRIMS && errors[i] < result->smoothed_error; i++) {
        result->smoothed_error = errors[i];
        result->kept_range = trims[i];
    }
}

size_t smoothing_scratch(size_t inputs, size_t weight_rows, size_t width, unsigned threads)
{
    enum { VECTORS = 3 + 2 * CANDIDATES, PADDING = 8 * 16 };

    return inputs * (weight_rows + 1) + VECTORS * width + PADDING +
           threads * thread_values(inputs, weight_rows);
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
    size_t per_thread = thread_values(inputs, problem->weights.rows);
    struct search search = { .problem = problem, .width = width, .next = problem->scratch };
    float *thread_scratch = take(&search, problem->threads * per_thread), errors[CANDIDATES];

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
#pragma omp parallel for schedule(dynamic) num_threads(problem->threads)
    for (size_t i = 0; i < CANDIDATES; i++) {
        errors[i] = INFINITY;
        if (results[candidates[i].goal].divisors && (!problem->is_fixed || is_plain(i)))
            errors[i] =
                try_candidate(&search, i, thread_scratch + omp_get_thread_num() * per_thread);
    }
    choose(&search, errors, results);
#pragma omp parallel for num_threads(problem->threads)
    for (int goal = 0; goal < GOAL_WEIGHTS; goal++)
        if (results[goal].divisors && !problem->is_fixed)
            try_caps(&search, goal, &results[goal],
                     thread_scratch + omp_get_thread_num() * per_thread);
    if (problem->may_trim && results[GOAL_STATIC].divisors)
        trim_range(&search, &results[GOAL_STATIC], thread_scratch, per_thread);
    return has_finite_errors(results);
}
