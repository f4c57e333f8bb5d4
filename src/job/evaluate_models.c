#include "src/job/evaluate_models.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "quant/layer_math.h"
#include "src/job/downloads.h"
#include "src/model/forward.h"

enum { LOGIT_TOKENS = 192 };

/* Embeddings further apart than this are rotated, or another model's. */
#define COMPARABLE_ERROR 0.25

/* The first sample's states: the first model's before and after a sublayer, and another's try. */
enum { FIRST_BEFORE, FIRST_AFTER, OTHER_AFTER, TRIAL_STATES };

/* One of the models, with its sums over all tokens. */
struct subject {
    struct checkpoint *checkpoint;
    struct model *model;
    struct states states;
    double log_loss, kl, agreements;
    struct pooled_error pooled;

    /* For each sublayer: the RMS error of its output, relative, when it gets the first model's
     * input. NULL if the hidden states of the two cannot be compared. */
    double *sublayer_errors;
};

struct evaluator {
    const struct evaluate_request *request;
    const struct resources *resources;
    struct arena *arena;
    struct subject *subjects;
    size_t count;
    struct pooling pooling;
    struct sample_set samples;
    struct forward forward;
    struct batch trial;
    struct states trials[TRIAL_STATES];
    float *logits[2]; /* the first model's, and another's */
    bool *is_last;    /* for each token: whether it ends its sample, and so predicts nothing */
    struct progress progress;
};

static bool predicts_tokens(const struct evaluator *evaluator)
{
    return evaluator->subjects[0].model->head.linear;
}

static bool simulates_cache(const struct model *model)
{
    for (size_t i = 0; i < model->sublayer_count; i++)
        if (model->sublayers[i].cache.code)
            return true;
    return false;
}

static int open_subject(struct evaluator *evaluator, struct subject *subject, const char *path,
                        struct error *err)
{
    struct reporter *reporter = evaluator->resources->reporter;
    const struct subject *first = evaluator->subjects;

    subject->checkpoint = checkpoint_open(path, err);
    subject->model = subject->checkpoint ? model_open(subject->checkpoint, err) : NULL;
    if (!subject->model || model_simulate(subject->model, err))
        return -1;
    shards_report(&subject->checkpoint->shards, reporter);
    if (evaluator->request->has_planned_downloads ? check_room_for_run(subject->model, err)
                                                  : prepare_runs(subject->model, 1, reporter, err))
        return -1;
    if ((subject == first &&
         pooled_outputs_choose(&evaluator->pooling, first->model, reporter, err)) ||
        pooled_outputs_check(&evaluator->pooling, first->model, subject->model, err))
        return -1;
    if (subject->checkpoint->dialect.narrow_inputs)
        report_warning(reporter,
                       "%s: servers may round its inputs to %s too, which is not simulated",
                       subject->checkpoint->path, subject->checkpoint->dialect.narrow_inputs);
    if (dialect_quantizes_cache(&subject->checkpoint->dialect) && !simulates_cache(subject->model))
        report_warning(reporter, "%s: its KV cache is quantized too, which is not simulated",
                       subject->checkpoint->path);
    uint64_t own = subject->model->architecture.vocabulary;
    uint64_t wanted = first->model->architecture.vocabulary;
    if (own != wanted)
        return refuse(err,
                      "%s: has %" PRIu64 " tokens in its vocabulary and %s has %" PRIu64
                      ", so they cannot be compared; evaluate each alone",
                      subject->checkpoint->path, own, first->checkpoint->path, wanted);
    return 0;
}

static struct forward_size size_for_all(const struct evaluator *evaluator)
{
    struct forward_size most = { 0 };

    for (size_t i = 0; i < evaluator->count; i++) {
        struct forward_size size =
            forward_size_of(evaluator->subjects[i].model, &evaluator->samples);
        most.pool_values = MAX(most.pool_values, size.pool_values);
        most.scratch_values = MAX(most.scratch_values, size.scratch_values);
        most.rope_values = MAX(most.rope_values, size.rope_values);
        most.batch_tokens = size.batch_tokens;
    }
    return most;
}

static int allocate_buffers(struct evaluator *evaluator, struct error *err)
{
    const struct architecture *first = &evaluator->subjects[0].model->architecture;
    const struct sample_set *samples = &evaluator->samples;
    size_t tokens = samples->ids.count;
    size_t logit_values = predicts_tokens(evaluator) ? LOGIT_TOKENS * first->vocabulary : 0;
    size_t trial_tokens = samples->all.items[0].length;
    struct forward_size size = size_for_all(evaluator);
    struct run_cost cost = forward_cost(size);
    struct memory_need need = { cost.fixed_bytes, cost.worker_bytes };
    uint64_t peak;

    need.fixed +=
        (2 * logit_values + TRIAL_STATES * trial_tokens * state_width(first)) * sizeof(float) +
        tokens * sizeof(bool) +
        pooled_outputs_bytes(&evaluator->pooling, evaluator->subjects[0].model);
    for (size_t i = 0; i < evaluator->count; i++) {
        struct run_cost own = forward_token_cost(evaluator->subjects[i].model, tokens);
        need.fixed += own.fixed_bytes;
        cost.state_bytes += own.state_bytes;
    }
    bool spills = !add_if_it_fits(evaluator->resources, &need, cost.state_bytes);
    unsigned workers = workers_within(evaluator->resources, need, &peak, err);
    if (!workers || check_stack(err))
        return -1;

    evaluator->forward = forward_make(size, samples, workers, &evaluator->resources->kernels);
    if (spills)
        evaluator->forward.spill_folder = host_temporary_folder();
    evaluator->logits[0] = allocate_floats(logit_values);
    evaluator->logits[1] = allocate_floats(logit_values);
    evaluator->is_last = allocate(tokens, sizeof(bool));
    for (size_t i = 0; i < samples->all.count; i++)
        evaluator->is_last[samples->all.items[i].first + samples->all.items[i].length - 1] = true;
    evaluator->trial = (struct batch){ samples->all.items, 1, 0, trial_tokens };
    for (size_t i = 0; i < TRIAL_STATES; i++)
        if (states_open(&evaluator->trials[i], trial_tokens, state_width(first), NULL, err))
            return -1;
    return 0;
}

static void advance(struct evaluator *evaluator)
{
    evaluator->progress.done++;
    evaluator->resources->reporter->progress(evaluator->resources->reporter, &evaluator->progress);
}

static struct matrix trial_states(const struct evaluator *evaluator, int which)
{
    const struct states *states = &evaluator->trials[which];
    return matrix_of(states->values, states->tokens, states->width);
}

/* How far the trial is from `after`, relative to the step from `before` (or from 0) to there.
 * Each token counts alike, or the few with huge activations would be all that showed. */
static double trial_error(const struct evaluator *evaluator, bool from_zero)
{
    struct matrix before = trial_states(evaluator, FIRST_BEFORE),
                  after = trial_states(evaluator, FIRST_AFTER);
    struct matrix trial = trial_states(evaluator, OTHER_AFTER);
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
    const struct model *model = evaluator->subjects[index].model,
                       *first = evaluator->subjects[0].model;
    struct states *states = &evaluator->subjects[index].states;
    struct subject *subject = &evaluator->subjects[index];

    if (states_open(states, evaluator->samples.ids.count, state_width(&model->architecture),
                    evaluator->forward.spill_folder, err) ||
        forward_embed(&evaluator->forward, model, states, err))
        return -1;
    bool is_alike = model->sublayer_count == first->sublayer_count &&
                    states->width == state_width(&first->architecture);
    if (is_alike &&
        states_load(states, 0, trial_states(evaluator, index ? OTHER_AFTER : FIRST_AFTER), err))
        return -1;
    if (index && is_alike && !(trial_error(evaluator, true) > COMPARABLE_ERROR))
        subject->sublayer_errors =
            arena_allocate(evaluator->arena, model->sublayer_count, sizeof(double));
    return 0;
}

static int try_sublayer(struct evaluator *evaluator, size_t index, size_t sublayer,
                        struct error *err)
{
    const struct model *model = evaluator->subjects[index].model;
    struct states *trial = &evaluator->trials[OTHER_AFTER];

    if (states_store(trial, 0, trial_states(evaluator, FIRST_BEFORE), err) ||
        forward_sublayer(&evaluator->forward, model, &model->sublayers[sublayer], &evaluator->trial,
                         1, trial, err))
        return -1;
    evaluator->subjects[index].sublayer_errors[sublayer] = trial_error(evaluator, false);
    return 0;
}

static int run_sublayer(struct evaluator *evaluator, size_t index, size_t sublayer,
                        struct error *err)
{
    const struct model *model = evaluator->subjects[index].model;
    struct forward *forward = &evaluator->forward;
    struct states *states = &evaluator->subjects[index].states;

    if ((!index && states_load(states, 0, trial_states(evaluator, FIRST_BEFORE), err)) ||
        forward_sublayer(forward, model, &model->sublayers[sublayer], forward->batches.items,
                         forward->batches.count, states, err) ||
        (!index && states_load(states, 0, trial_states(evaluator, FIRST_AFTER), err)) ||
        (evaluator->subjects[index].sublayer_errors &&
         try_sublayer(evaluator, index, sublayer, err)))
        return -1;
    advance(evaluator);
    return 0;
}

struct scores {
    struct matrix logits;
    const float *first_logits; /* the first model's, or NULL */
    double divergences[LOGIT_TOKENS];
    size_t picks[LOGIT_TOKENS];
};

static void score_token(void *context, size_t row)
{
    struct scores *scores = context;
    float *logits = row_of(scores->logits, row);
    size_t count = scores->logits.cols;

    scores->picks[row] = log_softmax(logits, count);
    if (scores->first_logits)
        scores->divergences[row] = kl_divergence(scores->first_logits + row * count, logits, count);
}

/* `favourites` are the first model's. */
static void score_tokens(struct evaluator *evaluator, size_t index, size_t first,
                         struct matrix logits, size_t *favourites)
{
    const uint32_t *ids = evaluator->samples.ids.items + first;
    struct subject *subject = &evaluator->subjects[index];
    struct scores scores = { logits, .first_logits = index ? evaluator->logits[0] : NULL };

    parallel_for(evaluator->forward.pass.team.size, logits.rows, score_token, &scores);
    for (size_t row = 0; row < logits.rows; row++) {
        if (!index)
            favourites[row] = scores.picks[row];
        if (!evaluator->is_last[first + row])
            subject->log_loss -= row_of(logits, row)[ids[row + 1]];
        subject->kl += scores.divergences[row];
        subject->agreements += scores.picks[row] == favourites[row];
    }
}

static int score_all(struct evaluator *evaluator, struct error *err)
{
    size_t tokens = evaluator->samples.ids.count;
    size_t favourites[LOGIT_TOKENS];

    evaluator->progress =
        (struct progress){ "scoring", "batches", 0, divide_up(tokens, LOGIT_TOKENS) };
    for (size_t first = 0; first < tokens; first += LOGIT_TOKENS) {
        for (size_t i = 0; i < evaluator->count; i++) {
            struct matrix logits =
                matrix_of(evaluator->logits[i > 0], MIN(tokens - first, (size_t)LOGIT_TOKENS),
                          evaluator->subjects[i].model->architecture.vocabulary);
            if (forward_logits(&evaluator->forward, evaluator->subjects[i].model,
                               &evaluator->subjects[i].states, first, logits, err))
                return -1;
            score_tokens(evaluator, i, first, logits, favourites);
        }
        advance(evaluator);
    }
    return 0;
}

static int compare_pooled(struct evaluator *evaluator, struct error *err)
{
    struct subject *first = evaluator->subjects;

    for (struct subject *subject = first; subject < first + evaluator->count; subject++) {
        struct finished_run runs[] = { { first->model, &first->states },
                                       { subject->model, &subject->states } };
        if (pooled_outputs_compare(&evaluator->pooling, &evaluator->forward,
                                   &evaluator->resources->kernels, runs, &subject->pooled, err))
            return -1;
    }
    return 0;
}

static int run_all(struct evaluator *evaluator, struct error *err)
{
    const struct subject *subjects = evaluator->subjects;
    size_t deepest = 0;

    evaluator->progress = (struct progress){ "running", "blocks", 0, 0 };
    for (size_t i = 0; i < evaluator->count; i++) {
        if (embed(evaluator, i, err))
            return -1;
        evaluator->progress.total += subjects[i].model->sublayer_count;
        deepest = MAX(deepest, subjects[i].model->sublayer_count);
    }
    for (size_t sublayer = 0; sublayer < deepest; sublayer++)
        for (size_t i = 0; i < evaluator->count; i++)
            if (sublayer < subjects[i].model->sublayer_count &&
                run_sublayer(evaluator, i, sublayer, err))
                return -1;
    return 0;
}

/* A NaN is the worst. */
static int by_error(const void *left, const void *right)
{
    double a = fmin(((const struct block_error *)left)->error, INFINITY);
    double b = fmin(((const struct block_error *)right)->error, INFINITY);

    return (a < b) - (a > b);
}

static struct model_result result_of(const struct evaluator *evaluator,
                                     const struct subject *subject)
{
    const struct model *model = subject->model;
    double tokens = (double)evaluator->samples.ids.count;
    struct model_result result = {
        .perplexity = exp(subject->log_loss / (tokens - (double)evaluator->samples.all.count)),
        .kl = subject->kl < 0 ? 0 : subject->kl / tokens, /* below 0 only by rounding */
        .top1 = subject->agreements / tokens,
        .pooled = subject->pooled,
        .block_count = subject->sublayer_errors ? model->sublayer_count : 0,
    };

    if (!predicts_tokens(evaluator))
        result.perplexity = result.kl = result.top1 = NAN;
    result.blocks = arena_allocate(evaluator->arena, result.block_count, sizeof *result.blocks);
    for (size_t i = 0; i < result.block_count; i++)
        result.blocks[i] =
            (struct block_error){ arena_printf(evaluator->arena, "%s", model->sublayers[i].name),
                                  subject->sublayer_errors[i] };
    qsort(result.blocks, result.block_count, sizeof *result.blocks, by_error);
    return result;
}

static int evaluate(struct evaluator *evaluator, struct evaluate_result *result, struct error *err)
{
    const struct evaluate_request *request = evaluator->request;
    const struct subject *first = evaluator->subjects;
    struct text_request text = request->text;

    for (size_t i = 0; i < evaluator->count; i++)
        if (open_subject(evaluator, &evaluator->subjects[i], request->paths[i], err))
            return -1;
    result->predicts_tokens = predicts_tokens(evaluator);
    result->pooled = evaluator->pooling.output;
    if (request->needs_kl && !result->predicts_tokens)
        return refuse(err,
                      "%s: is an embedding model or a classifier, which has no KL; leave out "
                      "--max-kl, and go by the verdict",
                      first->checkpoint->path);
    text.keeps_closing_tokens = !result->predicts_tokens;
    if (samples_load(&evaluator->samples, &text, TEXT_FOR_EVALUATION, first->checkpoint->folder,
                     first->model->architecture.vocabulary, evaluator->resources->reporter, err) ||
        forward_check_samples(first->model, &evaluator->samples, err) ||
        allocate_buffers(evaluator, err))
        return -1;
    if (request->is_dry_run)
        return 0;
    if (run_all(evaluator, err) || (result->predicts_tokens && score_all(evaluator, err)) ||
        (result->pooled && compare_pooled(evaluator, err)))
        return -1;
    result->samples = evaluator->samples.all.count;
    result->tokens = evaluator->samples.ids.count;
    result->models = arena_allocate(evaluator->arena, evaluator->count, sizeof *result->models);
    for (size_t i = 0; i < evaluator->count; i++)
        result->models[i] = result_of(evaluator, &evaluator->subjects[i]);
    return 0;
}

int evaluate_models(const struct evaluate_request *request, const struct resources *resources,
                    struct evaluate_result *result, struct error *err)
{
    struct evaluator evaluator = {
        .request = request,
        .resources = resources,
        .arena = &result->arena,
        .subjects = arena_allocate(&result->arena, request->count, sizeof(struct subject)),
        .count = request->count,
    };
    int status = evaluate(&evaluator, result, err);

    for (size_t i = 0; i < evaluator.count; i++) {
        states_close(&evaluator.subjects[i].states);
        model_close(evaluator.subjects[i].model);
        checkpoint_close(evaluator.subjects[i].checkpoint);
    }
    for (size_t i = 0; i < TRIAL_STATES; i++)
        states_close(&evaluator.trials[i]);
    free(evaluator.logits[0]);
    free(evaluator.logits[1]);
    free(evaluator.is_last);
    forward_free(&evaluator.forward);
    samples_free(&evaluator.samples);
    return status;
}
