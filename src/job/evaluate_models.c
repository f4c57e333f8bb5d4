#include "src/job/evaluate_models.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

struct job {
    const struct evaluate_request *request;
    const struct resources *resources;
    struct arena *arena;
    struct checkpoint **checkpoints;
    struct model **models;
    struct sample_set samples;
};

static int open_model(struct job *job, size_t index, struct error *err)
{
    struct checkpoint *checkpoint = job->checkpoints[index] =
        checkpoint_open(job->request->paths[index], err);
    struct model *model = job->models[index] = checkpoint ? model_open(checkpoint, err) : NULL;

    if (!model || model_simulate(model, err))
        return -1;
    if (!model->head.linear)
        return refuse(err,
                      "%s: is an embedding model or a classifier, and eval measures only how a "
                      "model predicts tokens; compare its outputs in the server instead",
                      checkpoint->path);
    if (json_member(checkpoint->dialect.rules, "kv_cache_scheme") ||
        json_member(checkpoint->dialect.rules, "kv_cache_type"))
        report_warning(job->resources->reporter,
                       "%s: its KV cache is quantized too, which is not simulated",
                       checkpoint->path);
    uint64_t own = model->architecture.vocabulary, first = job->models[0]->architecture.vocabulary;
    if (own != first)
        return refuse(err,
                      "%s: has %" PRIu64 " tokens in its vocabulary and %s has %" PRIu64
                      ", so they cannot be compared; evaluate each alone",
                      checkpoint->path, own, job->checkpoints[0]->path, first);
    return 0;
}

/* A NaN is the worst. */
static int by_error(const void *left, const void *right)
{
    double a = fmin(((const struct block_error *)left)->error, INFINITY);
    double b = fmin(((const struct block_error *)right)->error, INFINITY);

    return (a < b) - (a > b);
}

static struct model_result result_of(const struct model *model, const struct score *score,
                                     struct arena *arena)
{
    struct model_result result = { score->perplexity, score->kl, score->top1, NULL,
                                   score->block_errors ? model->block_count : 0 };

    result.blocks = arena_allocate(arena, result.block_count, sizeof *result.blocks);
    for (size_t i = 0; i < result.block_count; i++)
        result.blocks[i] = (struct block_error){ arena_printf(arena, "%s", model->blocks[i].name),
                                                 score->block_errors[i] };
    qsort(result.blocks, result.block_count, sizeof *result.blocks, by_error);
    return result;
}

static int budget(struct evaluation *evaluation, const struct resources *resources,
                  struct error *err)
{
    struct run_cost cost = evaluation_cost_of(evaluation);
    struct memory_need need = { cost.fixed_bytes, cost.worker_bytes, .uses_blas = true };
    const char *temporary = getenv("TMPDIR");
    uint64_t peak;

    /* Not /tmp, which is often memory itself. */
    if (!add_if_it_fits(resources, &need, cost.state_bytes))
        evaluation->spill_folder = temporary && *temporary ? temporary : "/var/tmp";
    evaluation->workers = workers_within(resources, need, &peak, err);
    return evaluation->workers ? 0 : -1;
}

static int run(struct job *job, struct evaluate_result *result, struct error *err)
{
    const struct resources *resources = job->resources;
    size_t count = job->request->count;
    struct score *scores = arena_allocate(job->arena, count, sizeof *scores);
    struct evaluation evaluation = {
        job->models, count, &job->samples, NULL, 0, &resources->kernels, resources->reporter
    };

    for (size_t i = 0; i < count; i++) {
        if (open_model(job, i, err))
            return -1;
        scores[i].block_errors =
            arena_allocate(job->arena, job->models[i]->block_count, sizeof(double));
    }
    if (samples_load(&job->samples, &job->request->text, TEXT_FOR_EVALUATION,
                     job->checkpoints[0]->folder, job->models[0]->architecture.vocabulary,
                     resources->reporter, err) ||
        budget(&evaluation, resources, err) || evaluation_run(&evaluation, scores, err))
        return -1;
    result->samples = job->samples.all.count;
    result->tokens = job->samples.ids.count;
    result->models = arena_allocate(job->arena, count, sizeof *result->models);
    for (size_t i = 0; i < count; i++)
        result->models[i] = result_of(job->models[i], &scores[i], job->arena);
    return 0;
}

int evaluate_models(const struct evaluate_request *request, const struct resources *resources,
                    struct evaluate_result *result, struct error *err)
{
    struct job job = {
        .request = request,
        .resources = resources,
        .arena = &result->arena,
        .checkpoints = arena_allocate(&result->arena, request->count, sizeof(struct checkpoint *)),
        .models = arena_allocate(&result->arena, request->count, sizeof(struct model *)),
    };
    int status = run(&job, result, err);

    samples_free(&job.samples);
    for (size_t i = 0; i < request->count; i++) {
        model_close(job.models[i]);
        checkpoint_close(job.checkpoints[i]);
    }
    return status;
}
