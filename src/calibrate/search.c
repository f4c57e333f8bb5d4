#include "src/calibrate/search.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "quant/floats.h"

/* Rows of weights that stand for all of a place's consumers. An expert has few tokens to
 * share the cost of its search, and one consumer. */
enum { SAMPLED_ROWS = 384, SAMPLED_EXPERT_ROWS = 128, MAX_SAMPLED_CONSUMERS = 16 };

struct weight_sample {
    const struct basis *basis;
    struct matrix rows;
    const struct module *consumers[MAX_SAMPLED_CONSUMERS];
    size_t ends[MAX_SAMPLED_CONSUMERS], count;
    bool is_dead[MAX_SAMPLED_CONSUMERS];
};

size_t search_scratch(size_t width, unsigned threads)
{
    return round_up(GOAL_COUNT * width, 16) + round_up(SAMPLED_ROWS * width, 16) +
           smoothing_scratch(KEPT_TOKENS, SAMPLED_ROWS, width, threads);
}

static void plan_sample(struct weight_sample *sample, const struct place *place, float *values)
{
    size_t rows = 0, most = place->is_routed ? SAMPLED_EXPERT_ROWS : SAMPLED_ROWS;

    sample->count = MIN(place->consumer_count, (size_t)MAX_SAMPLED_CONSUMERS);
    for (size_t i = 0; i < sample->count; i++) {
        /* An odd step, so that the gates and ups of experts both have their turn. */
        size_t step = place->consumer_count / sample->count;
        sample->consumers[i] = place->consumers[i * (step - (step % 2 == 0))];
        rows += MIN(sample->consumers[i]->linear->rows, most / sample->count);
        sample->ends[i] = rows;
    }
    sample->rows = matrix_of(values, rows, place->width);
}

static int read_sampled_row(void *context, struct worker *worker, size_t item)
{
    const struct weight_sample *sample = context;
    size_t consumer = 0;

    while (item >= sample->ends[consumer])
        consumer++;
    const struct linear *linear = sample->consumers[consumer]->linear;
    size_t begin = consumer ? sample->ends[consumer - 1] : 0,
           count = sample->ends[consumer] - begin;
    /* One from each stretch of rows; not always its first, or heads would line up with them. */
    uint64_t stretch = linear->rows / count;
    uint64_t row = (item - begin) * linear->rows / count + item * 7919 % stretch;
    float *out = row_of(sample->rows, item);
    if (reader_read_at(&worker->reader, linear->tensor, (linear->first_row + row) * linear->cols,
                       out, linear->cols, &worker->err))
        return -1;
    basis_turn_row(sample->basis, out, linear->cols, worker->scratch);
    return 0;
}

/* Moves each divisor a little, so that the norm's new weight is exactly a BF16 number, and so an
 * FP16 one: rounding it later would be an error that no consumer makes up for. */
static int snap_to_norm(const struct tensor *norm, const struct basis *basis, struct worker *worker,
                        struct matrix divisors, struct error *err)
{
    float *weights = worker->scratch;

    for (size_t j = 0; j < divisors.cols; j++)
        weights[j] = 1;
    if (!basis->absorbed && reader_read_at(&worker->reader, norm, 0, weights, divisors.cols, err))
        return -1;
    for (size_t goal = 0; goal < divisors.rows; goal++)
        for (size_t j = 0; j < divisors.cols; j++) {
            float *divisor = row_of(divisors, goal) + j;
            float stored = bf16_to_f32(f32_to_bf16(weights[j] / *divisor));
            if (isnormal(stored))
                *divisor = weights[j] / stored;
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

static void summarize(struct place_summary *summary, const struct smoothing_problem *problem,
                      const struct smoothing_result *results)
{
    for (enum goal goal = 0; goal < GOAL_COUNT; goal++) {
        summary->outcomes[0][goal] =
            (struct outcome){ live_range(problem, NULL), results[goal].plain_error };
        struct range range = live_range(problem, results[goal].divisors);
        range.low *= results[goal].kept_range;
        range.high *= results[goal].kept_range;
        summary->outcomes[1][goal] = (struct outcome){ range, results[goal].smoothed_error };
    }
}

static void leave_unsmoothed(const struct place *place, struct matrix divisors,
                             struct smoothing_result *results)
{
    for (size_t i = 0; i < divisors.rows * divisors.cols; i++)
        divisors.values[i] = 1;
    for (enum goal goal = 0; goal < GOAL_COUNT; goal++)
        results[goal] =
            (struct smoothing_result){ .divisors = row_of(divisors, goal), .kept_range = 1 };
    if (place->is_routed)
        results[GOAL_STATIC].divisors = NULL; /* no server has static experts */
}

/* A static layer may hold its bias as an integer, in steps of its two scales. A dead one's are so
 * small that the bias, which is all of its output, would not fit. */
static void mark_dead_biases(const struct weight_sample *sample, struct smoothing_result *fixed)
{
    for (size_t i = 0; i < sample->count; i++)
        if (sample->is_dead[i] && sample->consumers[i]->bias)
            fixed->plain_error = fixed->smoothed_error = 1;
}

static int search_divisors(const struct place *place, const struct basis *basis,
                           struct smoothing_problem problem, const struct team *team,
                           float *scratch, struct smoothing_result *results,
                           struct search_result *found, struct error *err)
{
    struct weight_sample sample = { .basis = basis };

    plan_sample(&sample, place, scratch);
    if (team_run(team, sample.rows.rows, read_sampled_row, &sample, err))
        return -1;
    size_t run_width = place->map.period - place->map.skip;
    problem.weights = sample.rows;
    problem.consumer_ends = sample.ends;
    problem.consumer_count = sample.count;
    problem.is_dead = sample.is_dead;
    problem.run_width = run_width;
    problem.tied_runs = place->map.stride / run_width;
    /* After a norm the extremes are common values, and before down_proj they matter too much. */
    problem.may_trim = place->space == SPACE_VALUES;
    problem.threads = team->size;
    problem.scratch = scratch + round_up(SAMPLED_ROWS * place->width, 16);
    found->is_searched = smoothing_search(&problem, results);
    if (!found->is_searched)
        leave_unsmoothed(place, found->divisors, results);
    mark_dead_biases(&sample, &results[GOAL_STATIC]);

    /* The last MLPs cancel the first token's huge activations, which magnifies its error there far
     * beyond what the outputs show. The static divisors flatten its peaks, and so protect it. */
    if (place->feeds_late_mlp && !basis->rotation)
        memcpy(results[GOAL_DYNAMIC].divisors, results[GOAL_STATIC].divisors,
               place->width * sizeof(float));
    return 0;
}

int search_place(struct tally *tally, const struct bases *bases, const struct team *team,
                 float *scratch, struct search_result *result, struct error *err)
{
    const struct place *place = tally->place;
    size_t values = GOAL_COUNT * place->width;
    struct smoothing_result results[GOAL_COUNT];
    struct smoothing_problem problem = { .has_feedback = bases != NULL };
    struct basis basis;

    result->divisors = matrix_of(scratch, GOAL_COUNT, place->width);
    result->is_searched = false;
    leave_unsmoothed(place, result->divisors, results);
    tally_conclude(tally, &problem);

    bool is_starved = place->is_routed && tally->leaders + tally->others < LEAST_EXPERT_TOKENS;
    bool failed =
        basis_open(&basis, bases, place, &team->workers[0].reader, err) ||
        (!is_starved && search_divisors(place, &basis, problem, team,
                                        scratch + round_up(values, 16), results, result, err)) ||
        (place->norm && result->is_searched &&
         snap_to_norm(place->norm->weight, &basis, &team->workers[0], result->divisors, err));
    basis_close(&basis);
    summarize(&result->summary, &problem, results);
    result->summary.tokens = (float)(tally->leaders + tally->others);
    return failed ? -1 : 0;
}
