#include "src/job/write_model.h"

#include <inttypes.h>
#include <sys/resource.h>

#include "base/host.h"
#include "src/stream/executor.h"
#include "src/stream/identity.h"
#include "src/stream/output.h"
#include "src/stream/separation.h"

struct job {
    const struct write_request *request;
    const struct resources *resources;
    struct write_result *result;
    struct checkpoint *source;
    struct side_files side;
    struct plan *plan;
    json_object *identity;
    struct destination destination;
    struct delivery *deliveries;
};

static int open_source(struct job *job, struct error *err)
{
    struct reporter *reporter = job->resources->reporter;

    job->source = checkpoint_open(job->request->source, err);
    if (!job->source)
        return -1;
    if (!job->source->folder)
        return 0;
    if (!job->source->config)
        report_warning(reporter,
                       "%s has no " CONFIG_NAME ", so no server will load the output as it is",
                       job->source->folder);
    return side_files_open(&job->side, job->source->folder, &job->source->shards, reporter, err);
}

static void add_to_tally(struct layer_tally *tally, const struct layer *layer)
{
    tally->layers++;
    tally->parameters += layer->rows * layer->cols;
}

static void describe_plan(const struct job *job)
{
    const struct plan *plan = job->plan;
    struct write_result *result = job->result;

    result->dtype = plan->dtype;
    result->input_bytes = checkpoint_bytes(job->source);
    result->output_bytes = plan->tensor_bytes;
    result->disk_bytes = plan_bytes(plan);
    result->tensors = plan->tensor_count;
    result->shards = plan->shard_count;
    result->side_files = job->side.count;
    for (size_t i = 0; i < job->source->tensors.count; i++)
        result->parameters += shape_elements(job->source->tensors.items[i].shape);
    for (size_t i = 0; i < plan->layers.all.count; i++) {
        const struct layer *layer = &plan->layers.all.items[i];
        add_to_tally(&result->by_scheme[plan->schemes[i]], layer);
        if (plan->schemes[i] == SCHEME_FLOAT)
            add_to_tally(&result->float_by_role[layer->role], layer);
    }
}

/* Returns how many files are still to be written. */
static size_t find_pending(struct job *job)
{
    size_t count = 0;

    job->deliveries = deliveries_make(&job->destination, job->plan);
    job->result->pending_bytes = 0;
    for (size_t i = 0; i < job->plan->files.count; i++)
        if (!job->deliveries[i].is_done) {
            job->result->pending_bytes += job->deliveries[i].record.size;
            count++;
        }
    return count;
}

static int check_room(struct job *job, struct error *err)
{
    uint64_t needed = 0, free_bytes = destination_free_bytes(&job->destination);
    struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

    getrlimit(RLIMIT_FSIZE, &limit);
    for (size_t i = 0; i < job->plan->files.count; i++) {
        const struct delivery *delivery = &job->deliveries[i];
        uint64_t size = output_padded_size(delivery->record.size);
        if (delivery->is_done)
            continue;
        if (size > limit.rlim_cur)
            return fail(err,
                        "%s: File too large: %" PRIu64
                        " bytes are over the file-size limit of %" PRIu64
                        "; raise the limit (ulimit -f), or use a smaller --max-shard-size",
                        delivery->path, size, (uint64_t)limit.rlim_cur);
        /* Whole blocks, and its share of the receipts and the manifest. */
        needed += round_up(size, 4 * KIB) + 8 * KIB + 64 * window_count(size);
    }
    if (needed > free_bytes)
        return fail(err,
                    "%s: not enough space: needs %s (%" PRIu64 " bytes), and %s (%" PRIu64
                    " bytes) are free; free some space, or choose another disk",
                    job->destination.path, size_text(needed).text, needed,
                    size_text(free_bytes).text, free_bytes);
    return 0;
}

/* Everything that can be refused without reading a tensor or writing a byte. */
static int prepare(struct job *job, struct error *err)
{
    const struct write_request *request = job->request;

    if (open_source(job, err) ||
        check_no_overlap(request->destination, job->source, &job->side, err))
        return -1;
    job->plan =
        plan_make(job->source, &job->side, &request->options, job->resources->reporter, err);
    if (!job->plan)
        return -1;
    describe_plan(job);
    job->identity = identity_make(job->plan, &job->side);
    if (destination_open(&job->destination, request->destination, job->identity, request->force,
                         err))
        return -1;
    find_pending(job);

    struct memory_need need = { executor_fixed_bytes(job->plan), executor_worker_bytes(job->plan) };
    job->result->workers = workers_within(job->resources, need, &job->result->memory_bytes, err);
    if (!job->result->workers)
        return -1;

    struct error shortage = { 0 };
    if (!request->is_dry_run)
        return check_room(job, err);
    if (check_room(job, &shortage))
        report_warning(job->resources->reporter, "%s", shortage.message);
    return 0;
}

static bool source_has_changed(const struct job *job)
{
    struct error ignored = { 0 };
    bool changed = checkpoint_check_unchanged(job->source, &ignored);

    for (size_t i = 0; i < job->side.count; i++)
        changed = changed || input_check_unchanged(&job->side.files[i].file, &ignored);
    return changed;
}

static int write_files(struct job *job, struct error *err)
{
    const struct write_result *result = job->result;
    struct reporter *reporter = job->resources->reporter;

    if (destination_claim(&job->destination, err))
        return -1;
    if (!find_pending(job))
        return 0;
    if (result->pending_bytes < result->disk_bytes)
        report_note(reporter, "continuing an earlier run, which wrote %s of %s",
                    size_text(result->disk_bytes - result->pending_bytes).text,
                    size_text(result->disk_bytes).text);
    if (job->destination.state == DESTINATION_OURS && destination_unpublish(&job->destination, err))
        return -1;

    struct execution execution = { job->plan, job->deliveries, &job->resources->kernels,
                                   result->workers, reporter };
    if (executor_run(&execution, err)) {
        if (err->blame == BLAME_INPUT || source_has_changed(job))
            destination_abandon(&job->destination);
        return -1;
    }
    return publish(&job->destination, job->plan, job->deliveries, err);
}

int write_model(const struct write_request *request, const struct resources *resources,
                struct write_result *result, struct error *err)
{
    struct job job = { .request = request, .resources = resources, .result = result };
    double start = host_seconds();

    *result = (struct write_result){ 0 };
    int status = prepare(&job, err);
    if (!status && !request->is_dry_run && result->pending_bytes)
        status = write_files(&job, err);
    result->seconds = host_seconds() - start;

    destination_close(&job.destination);
    json_object_put(job.identity);
    plan_free(job.plan);
    side_files_close(&job.side);
    checkpoint_close(job.source);
    return status;
}
