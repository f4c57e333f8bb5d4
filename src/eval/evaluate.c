#include "src/eval/evaluate.h"

#include <math.h>
#include <stdlib.h>

#include "quant/layer_math.h"

enum { LOGIT_TOKENS = 192 };

/* Embeddings further apart than this are rotated, or another model's. */
#define COMPARABLE_ERROR 0.25

/* The first sample's states: the first model's before and after a block, and another's try. */
enum { PROBE_BEFORE, PROBE_AFTER, PROBE_TRIAL, PROBE_COUNT };

struct evaluator {
    const struct evaluation *evaluation;
    struct score *scores;
    struct forward forward;
    struct states *states; /* for each model */
    struct batch probe;
    struct states probes[PROBE_COUNT];
    float *logits[2]; /* the first model's, and another's */
    bool *is_last;    /* for each token: whether it ends its sample, and so predicts nothing */
    struct progress progress;
};

static struct forward_size size_for_all(const struct evaluation *evaluation)
{
    struct forward_size most = { 0 };

    for (size_t i = 0; i < evaluation->count; i++) {
        struct forward_size size = forward_size_of(evaluation->models[i], evaluation->samples);
        most = (struct forward_size){ MAX(most.pool_values, size.pool_values),
                                      MAX(most.scratch_values, size.scratch_values),
                                      MAX(most.turn_values, size.turn_values),
                                      MAX(most.routing_bytes, size.routing_bytes),
                                      MAX(most.normed_bytes, size.normed_bytes) };
    }
    return most;
}

struct run_cost evaluation_cost_of(const struct evaluation *evaluation)
{
    const struct architecture *first = &evaluation->models[0]->architecture;
    const struct sample_set *samples = evaluation->samples;
    struct forward_size size = size_for_all(evaluation);
    uint64_t values = first->vocabulary * 2 * LOGIT_TOKENS +
                      PROBE_COUNT * samples->all.items[0].length * first->hidden;
    struct run_cost cost = { .fixed_bytes = forward_fixed_bytes(size) + values * sizeof(float) +
                                            (8 + evaluation->count * SPILLED_BYTES_PER_TOKEN) *
                                                samples->ids.count,
                             .worker_bytes = team_worker_bytes(size.scratch_values),
                             .state_bytes = size.normed_bytes };

    for (size_t i = 0; i < evaluation->count; i++)
        cost.state_bytes +=
            samples->ids.count * evaluation->models[i]->architecture.hidden * sizeof(float);
    return cost;
}

static void advance(struct evaluator *evaluator)
{
    evaluator->progress.done++;
    evaluator->evaluation->reporter->progress(evaluator->evaluation->reporter,
                                              &evaluator->progress);
}

static struct matrix probe_of(const struct evaluator *evaluator, int which)
{
    const struct states *states = &evaluator->probes[which];
    return matrix_of(states->values, states->tokens, states->width);
}

/* How far the trial is from `after`, relative to the step from `before` (or from 0) to there.
 * Each token counts alike, or the few with huge activations would be all that showed. */
static double probe_error(const struct evaluator *evaluator, bool from_zero)
{
    struct matrix before = probe_of(evaluator, PROBE_BEFORE),
                  after = probe_of(evaluator, PROBE_AFTER);
    struct matrix trial = probe_of(evaluator, PROBE_TRIAL);
    double sum = 0;

    for (size_t row = 0; row < after.rows; row++) {
        double step = from_zero
                          ? sum_of_squares(row_of(after, row), after.cols)
                          : squared_distance(row_of(after, row), row_of(before, row), after.cols);
        sum +=
            squared_distance(row_of(trial, row), row_of(after, row), after.cols) / (step + 1e-20);
    }
    return sqrt(sum / (double)after.rows);
}

static int embed(struct evaluator *evaluator, size_t index, struct error *err)
{
    const struct evaluation *evaluation = evaluator->evaluation;
    const struct model *model = evaluation->models[index], *first = evaluation->models[0];
    struct states *states = &evaluator->states[index];
    struct score *score = &evaluator->scores[index];

    if (states_open(states, evaluation->samples->ids.count, model->architecture.hidden,
                    evaluation->spill_folder, err) ||
        forward_embed(&evaluator->forward, model, states, err))
        return -1;
    bool is_alike =
        model->block_count == first->block_count && states->width == first->architecture.hidden;
    if (is_alike &&
        states_load(states, 0, probe_of(evaluator, index ? PROBE_TRIAL : PROBE_AFTER), err))
        return -1;
    if (!index || !is_alike || probe_error(evaluator, true) > COMPARABLE_ERROR)
        score->block_errors = NULL;
    return 0;
}

static int probe_block(struct evaluator *evaluator, size_t index, size_t block, struct error *err)
{
    const struct model *model = evaluator->evaluation->models[index];
    struct states *trial = &evaluator->probes[PROBE_TRIAL];

    if (states_store(trial, 0, probe_of(evaluator, PROBE_BEFORE), err) ||
        forward_block(&evaluator->forward, model, &model->blocks[block], &evaluator->probe, 1,
                      trial, err))
        return -1;
    evaluator->scores[index].block_errors[block] = probe_error(evaluator, false);
    return 0;
}

static int run_block(struct evaluator *evaluator, size_t index, size_t block, struct error *err)
{
    const struct model *model = evaluator->evaluation->models[index];
    struct forward *forward = &evaluator->forward;
    struct states *states = &evaluator->states[index];

    if ((!index && states_load(states, 0, probe_of(evaluator, PROBE_BEFORE), err)) ||
        forward_block(forward, model, &model->blocks[block], forward->batches.items,
                      forward->batches.count, states, err) ||
        (!index && states_load(states, 0, probe_of(evaluator, PROBE_AFTER), err)) ||
        (evaluator->scores[index].block_errors && probe_block(evaluator, index, block, err)))
        return -1;
    advance(evaluator);
    return 0;
}

/* Adds up, in the score, what score_all() turns into means. `favourites` are the first model's. */
static void score_tokens(struct evaluator *evaluator, size_t index, size_t first,
                         struct matrix logits, size_t *favourites)
{
    const uint32_t *ids = evaluator->evaluation->samples->ids.items + first;
    struct score *score = &evaluator->scores[index];
    double divergences[LOGIT_TOKENS];
    size_t picks[LOGIT_TOKENS];

#pragma omp parallel for num_threads(evaluator->forward.team.size)
    for (size_t row = 0; row < logits.rows; row++) {
        picks[row] = log_softmax(row_of(logits, row), logits.cols);
        divergences[row] = index ? kl_divergence(evaluator->logits[0] + row * logits.cols,
                                                 row_of(logits, row), logits.cols)
                                 : 0;
    }
    for (size_t row = 0; row < logits.rows; row++) {
        if (!index)
            favourites[row] = picks[row];
        if (!evaluator->is_last[first + row])
            score->perplexity -= row_of(logits, row)[ids[row + 1]];
        score->kl += divergences[row];
        score->top1 += picks[row] == favourites[row];
    }
}

static int score_all(struct evaluator *evaluator, struct error *err)
{
    const struct evaluation *evaluation = evaluator->evaluation;
    size_t tokens = evaluation->samples->ids.count,
           predicted = tokens - evaluation->samples->all.count;
    size_t favourites[LOGIT_TOKENS];

    evaluator->progress =
        (struct progress){ "scoring", "batches", 0, divide_up(tokens, LOGIT_TOKENS) };
    for (size_t first = 0; first < tokens; first += LOGIT_TOKENS) {
        for (size_t i = 0; i < evaluation->count; i++) {
            struct matrix logits =
                matrix_of(evaluator->logits[i > 0], MIN(tokens - first, (size_t)LOGIT_TOKENS),
                          evaluation->models[i]->architecture.vocabulary);
            if (forward_logits(&evaluator->forward, evaluation->models[i], &evaluator->states[i],
                               first, logits, err))
                return -1;
            score_tokens(evaluator, i, first, logits, favourites);
        }
        advance(evaluator);
    }
    for (struct score *score = evaluator->scores; score < evaluator->scores + evaluation->count;
         score++) {
        score->perplexity = exp(score->perplexity / (double)predicted);
        score->kl = score->kl < 0 ? 0 : score->kl / (double)tokens; /* below 0 only by rounding */
        score->top1 /= (double)tokens;
    }
    return 0;
}

static int run(struct evaluator *evaluator, struct error *err)
{
    const struct evaluation *evaluation = evaluator->evaluation;
    size_t deepest = 0;

    for (size_t i = 0; i < PROBE_COUNT; i++)
        if (states_open(&evaluator->probes[i], evaluator->probe.tokens,
                        evaluation->models[0]->architecture.hidden, NULL, err))
            return -1;
    for (size_t i = 0; i < evaluation->count; i++) {
        if (embed(evaluator, i, err))
            return -1;
        evaluator->progress.total += evaluation->models[i]->block_count;
        deepest = MAX(deepest, evaluation->models[i]->block_count);
    }
    for (size_t block = 0; block < deepest; block++)
        for (size_t i = 0; i < evaluation->count; i++)
            if (block < evaluation->models[i]->block_count && run_block(evaluator, i, block, err))
                return -1;
    return score_all(evaluator, err);
}

int evaluation_run(const struct evaluation *evaluation, struct score *scores, struct error *err)
{
    const struct sample_set *samples = evaluation->samples;
    size_t logit_values = LOGIT_TOKENS * evaluation->models[0]->architecture.vocabulary;
    struct evaluator evaluator = {
        .evaluation = evaluation,
        .scores = scores,
        .forward = forward_make(size_for_all(evaluation), samples, evaluation->workers,
                                evaluation->kernels),
        .states = allocate(evaluation->count, sizeof *evaluator.states),
        .probe = { samples->all.items, 1, 0, samples->all.items[0].length },
        .logits = { allocate_floats(logit_values), allocate_floats(logit_values) },
        .is_last = allocate(samples->ids.count, sizeof(bool)),
        .progress = { "running", "blocks", 0, 0 },
    };

    evaluator.forward.spill_folder = evaluation->spill_folder;
    for (size_t i = 0; i < samples->all.count; i++)
        evaluator.is_last[samples->all.items[i].first + samples->all.items[i].length - 1] = true;
    int status = run(&evaluator, err);

    for (size_t i = 0; i < evaluation->count; i++)
        states_close(&evaluator.states[i]);
    for (size_t i = 0; i < PROBE_COUNT; i++)
        states_close(&evaluator.probes[i]);
    free(evaluator.states);
    free(evaluator.logits[0]);
    free(evaluator.logits[1]);
    free(evaluator.is_last);
    forward_free(&evaluator.forward);
    return status;
}
