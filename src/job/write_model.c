#include "src/job/write_model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/host.h"
#include "src/calibrate/work_file.h"
#include "src/job/defaults.h"
#include "src/job/downloads.h"
#include "src/job/serving.h"
#include "src/model/layer_files.h"
#include "src/plan/size_limit.h"
#include "src/stream/executor.h"
#include "src/stream/identity.h"
#include "src/stream/output.h"
#include "src/stream/separation.h"
#include "src/verify/verify.h"

struct job {
    struct arena arena;
    const struct write_request *request;
    const struct resources *resources;
    struct reporter *reporter;
    struct write_result *result;
    struct checkpoint *source;
    struct side_files side;
    struct plan_options options;
    struct calibration calibration;
    struct plan *plan;
    struct destination destination;
    struct delivery *deliveries;
};

/* Refuses, before anything is read, what the flags alone rule out. */
static int resolve_target(struct plan_options *options, struct reporter *reporter,
                          struct error *err)
{
    if (is_sparse(options->scheme) && !options->target.device) {
        report_note(reporter, "--scheme w8a8s is for the 310P, so its rules apply");
        target_set_device(&options->target, "300I-Pro", err);
    }
    if (!options->format)
        options->format = target_format_for(options->target, options->scheme, NULL);
    enum format format = target_resolve(&options->target, options->format);
    unsigned features = model_features(NULL, options->dtype) | cache_features(options->cache_code) |
                        (options->has_scheme ? scheme_features(options->scheme) : 0);
    struct findings findings = { 0 };

    options->format = !options->scheme ? FORMAT_NONE : format;

    for (size_t i = 0; i < options->choices.count; i++)
        features |= scheme_features(options->choices.items[i].scheme);
    if (options->group_size && !(features & HAS_W4A16))
        return refuse(
            err,
            "--group-size is for --scheme w4a16: other schemes have one scale a row; leave it out");
    if (options->group_size)
        features |= group_features(options->group_size);
    target_report_assumption(&options->target, reporter);
    /* The model may yet prove to be one for the stand-in of an implied server. */
    struct folder_traits traits = { NULL, options->format, features };
    struct target stand_in = target_stand_in(options->target);
    if (target_objection(&stand_in, traits, FINDING_PROBLEM, &findings.arena))
        target_check(&options->target, traits, &findings);
    if (is_ascend_format(options->format) && (features & HAS_FP8) &&
        !findings.of[FINDING_PROBLEM].count)
        problem(&findings, "the Ascend formats have no FP8; use --scheme w8a8");
    if (!is_ascend_format(options->format) && (features & HAS_W8A8S) &&
        !findings.of[FINDING_PROBLEM].count)
        problem(&findings, "compressed-tensors has no W8A8S; use --format ascend");
    findings.of[FINDING_DOUBT].count = 0; /* those wait for the plan */
    return findings_enforce(&findings, reporter, err);
}

static bool is_one_of_several(const char *name)
{
    return matches_any(name, LIST("*[0-9]-of-[0-9]*")) &&
           strtol(strstr(name, "-of-") + strlen("-of-"), NULL, 10) > 1;
}

static int open_source(struct job *job, struct error *err)
{
    job->source = checkpoint_open(job->request->source, err);
    if (!job->source)
        return -1;
    if (!job->source->folder && is_one_of_several(last_part(job->source->path, '/')))
        report_warning(job->reporter,
                       "%s is one shard of several, so no server will load the output; for the "
                       "whole model, give its folder",
                       job->source->path);
    if (!job->source->folder)
        return 0;
    if (!job->source->config)
        report_warning(job->reporter,
                       "%s has no " CONFIG_NAME ", so no server will load the output as it is",
                       job->source->folder);
    return side_files_open(&job->side, job->source->folder, &job->source->shards, job->reporter,
                           err);
}

static bool awaits_calibration(const struct job *job)
{
    return job->calibration.is_own && !job->calibration.statistics;
}

/* `sensitivities` is NULL until they are measured. */
static int plan_by(struct job *job, const struct table *sensitivities, struct error *err)
{
    const struct calibration *calibration = &job->calibration;
    struct plan_inputs inputs = {
        .source = job->source,
        .side = &job->side,
        .options = &job->options,
        .statistics = calibration->statistics,
        .encoded = calibration->encoded,
        .rotates_stream = rotation_of(&calibration->rotations, SPACE_STREAM) != NULL,
        .awaits_statistics = awaits_calibration(job),
    };

    plan_free(job->plan);
    job->plan = NULL;
    if (settle_raises(&job->options, inputs, sensitivities, &job->arena, err))
        return -1;
    job->plan = plan_make(&inputs, job->reporter, err);
    if (!job->plan || check_size_limit(job->plan, err))
        return -1;

    const char *folder = job->request->destination;
    struct findings findings = { 0 };
    unsigned features = 0;
    int status = review_plan(job->plan, folder, &findings, &features, err);
    if (findings_enforce(&findings, job->reporter, err) || status)
        return -1;
    write_result_describe(job->result, job->plan, job->side.count);
    describe_serving(job->result, job->plan, folder, features, job->reporter);
    return 0;
}

static int make_plan(struct job *job, struct error *err)
{
    const struct statistics *statistics = job->calibration.statistics;

    return plan_by(job, statistics ? &statistics->sensitivities : NULL, err);
}

/* For --method best, which encodes as it calibrates. */
static const struct policy *policy_for(void *context, const struct table *sensitivities,
                                       struct error *err)
{
    struct job *job = context;

    return plan_by(job, sensitivities, err) ? NULL : job->plan->policy;
}

/* Opens the statistics in the run folder, and plans again with them. */
static int use_own_statistics(struct job *job, struct error *err)
{
    const char *path = destination_run_path(&job->destination, STATISTICS_NAME);
    const char *work = destination_run_path(&job->destination, WORK_NAME);
    /* An earlier release's work file has another layout. */
    bool has_work = job->options.method == METHOD_BEST && path_exists(work) &&
                    job->destination.state != DESTINATION_RELEASED;

    if (!calibration_load(&job->calibration, path, err) && has_work)
        job->calibration.encoded = work_file_open(work, err);
    if (has_error(err))
        return err->blame == BLAME_INPUT ? refuse(err, "or delete %s to start again", path) : -1;
    return make_plan(job, err);
}

static void find_pending(struct job *job)
{
    struct write_result *result = job->result;

    job->deliveries = deliveries_make(&job->destination, job->plan);
    result->pending_bytes = 0;
    result->was_finished = true;
    for (size_t i = 0; i < job->plan->files.count; i++) {
        result->pending_bytes += job->deliveries[i].is_due ? job->deliveries[i].record.size : 0;
        result->was_finished &= job->deliveries[i].is_done;
    }
}

static int check_file_size(const char *path, uint64_t size, const char *other_remedy,
                           struct error *err)
{
    struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

    getrlimit(RLIMIT_FSIZE, &limit);
    if (size <= limit.rlim_cur)
        return 0;
    return fail(err,
                "%s: File too large: %" PRIu64 " bytes are over the file-size limit of %" PRIu64
                "; raise the limit (ulimit -f), or use %s",
                path, size, (uint64_t)limit.rlim_cur, other_remedy);
}

/* The size of the work file that calibration is yet to write, and of all its files. */
static uint64_t pending_work_bytes(const struct job *job)
{
    bool has_work_file = awaits_calibration(job) && job->options.method == METHOD_BEST;

    return has_work_file ? calibration_work_bytes(job->plan) : 0;
}

static uint64_t pending_calibration_bytes(const struct job *job)
{
    return awaits_calibration(job)
               ? job->calibration.step.report.disk_bytes + pending_work_bytes(job)
               : 0;
}

/* Whether the disk, its permissions and the file-size limit allow what is yet to be written. */
static int check_room(struct job *job, struct error *err)
{
    struct destination *destination = &job->destination;
    uint64_t needed = pending_calibration_bytes(job), compressed = 0;

    if (check_file_size(destination_run_path(destination, WORK_NAME), pending_work_bytes(job),
                        "--method smooth", err))
        return -1;
    for (size_t i = 0; i < job->plan->files.count; i++) {
        const struct delivery *delivery = &job->deliveries[i];
        uint64_t size = output_padded_size(delivery->record.size);
        if (!delivery->is_due)
            continue;
        if (check_file_size(delivery->path, size, "a smaller --max-shard-size", err))
            return -1;
        /* Whole blocks, and its share of the receipts and the manifest. */
        needed += round_up(size, 4 * KIB) + 8 * KIB + 64 * window_count(size);
        compressed += delivery->is_compressed ? size : 0;
    }
    /* A finished folder may be read-only. */
    if (needed &&
        (check_writable(destination->path, err) || check_writable(destination->run_folder, err)))
        return -1;
    uint64_t room = destination_free_bytes(destination);

    /* No trained weights that we have seen compress by a third. */
    if (needed <= room || needed - compressed / 3 > room)
        return check_space(destination->path, needed, room, err);
    report_warning(job->reporter, "%s: %s are free, which will do only if %s compress that far",
                   destination->path, size_text(room).text, size_text(needed).text);
    return 0;
}

/* The probes read the source, then calibration, then writing, and last the check of the KL. */
static int plan_downloads(struct job *job, struct error *err)
{
    const struct calibration *calibration = &job->calibration;
    struct arrivals arrivals = executor_arrivals(job->plan, job->deliveries);
    struct download_need need = { arrivals_total_bytes(&arrivals), arrivals_peak_bytes(&arrivals),
                                  1 + job->request->gate.is_set, job->destination.path,
                                  job->result->pending_bytes };

    arrivals_free(&arrivals);
    if (!need.pass_bytes)
        return 0;
    if (awaits_calibration(job)) {
        need.passes += CALIBRATION_PASSES;
        need.peak_bytes = MAX(need.peak_bytes, staged_layer_bytes(calibration->model));
        need.output_bytes += pending_calibration_bytes(job);
    }
    return prepare_downloads(job->source, need, job->reporter, err);
}

static int check_memory(struct job *job, struct error *err)
{
    struct memory_need need = { executor_fixed_bytes(job->plan), executor_worker_bytes(job->plan) };

    /* What calibration leaves behind: its threads' stacks and heaps, and a second plan in the first
     * one's heap. */
    if (awaits_calibration(job))
        need.fixed += job->calibration.step.setup.workers * team_worker_bytes(0) +
                      job->plan->tensor_count * KIB;
    job->result->workers = workers_within(job->resources, need, &job->result->memory_bytes, err);
    return job->result->workers ? 0 : -1;
}

/* Calibration refuses such a source. Converting or rounding part of a model has its uses. */
static void warn_of_missing_tensors(const struct job *job)
{
    struct error why = { 0 };

    if (job->calibration.model ? model_check_depth(job->calibration.model, &why)
                               : model_check(job->source, &why))
        report_warning(job->reporter, "%s load the output as it is: %s",
                       why.is_unsupported || job->calibration.model ? "a server may not"
                                                                    : "no server will",
                       why.first.text);
}

/* A cap too low for calibration may be further still from what writing needs: name the larger. */
static int prepare_calibration(struct job *job, struct error *err)
{
    struct calibration_step *step = &job->calibration.step;
    struct error later = { 0 };

    if (!calibration_prepare(&job->calibration, job->source, job->side.has_adapter, &job->options,
                             &job->request->calibration, job->resources, err))
        return 0;
    if (step->report.memory_bytes <= job->resources->max_memory)
        return -1;
    step->setup.workers = 1;
    if (!make_plan(job, &later) && check_memory(job, &later) &&
        job->result->memory_bytes > step->report.memory_bytes)
        *err = later;
    return -1;
}

/* An earlier release may have taken another method for the same command. */
static void describe_released(struct job *job)
{
    const char *folder = job->destination.path;

    for (enum method method = METHOD_RTN; method < METHOD_COUNT; method++)
        if (run_has_option(folder, "method", method_names[method]))
            job->result->method = method;
    report_note(job->reporter,
                "an earlier requant finished %s, and it is left as it is; `requant verify` checks "
                "it by today's rules, and --force writes it again",
                folder);
}

static int open_destination(struct job *job, struct error *err)
{
    const struct write_request *request = job->request;
    struct run run = { .identity = identity_make(job->plan, &job->side,
                                                 calibration_hash(&job->calibration)),
                       .force = request->force,
                       .needs_statistics = job->calibration.is_own,
                       .part = request->part,
                       .shard_count = job->plan->shard_count };

    if (run.part.count)
        run.owners = shares_deal(job->plan, run.part.count, &job->plan->arena);
    if (run.part.count > run.shard_count)
        report_note(job->reporter,
                    "only %zu of the %u parts have a shard to write; a smaller --max-shard-size "
                    "would give more",
                    run.shard_count, run.part.count);
    if (destination_open(&job->destination, request->destination, run, err))
        return -1;
    bool is_released = job->destination.state == DESTINATION_RELEASED;
    if (job->calibration.is_own && (job->destination.state == DESTINATION_OURS || is_released) &&
        use_own_statistics(job, err))
        return -1;
    if (is_released)
        describe_released(job);
    find_pending(job);
    if (job->options.method == METHOD_BEST && job->calibration.statistics &&
        !job->calibration.encoded && !job->result->was_finished)
        return refuse(err,
                      "%s: files are missing, and so is the work file that --method best made them "
                      "from; delete %s to start again",
                      request->destination,
                      destination_run_path(&job->destination, STATISTICS_NAME));
    return 0;
}

static int prepare_gate(const struct job *job, struct error *err)
{
    const struct write_request *request = job->request;

    if (request->gate.is_set && request->part.count)
        return refuse(err, "--max-kl needs the whole output; after the parts, run the same command "
                           "with --max-kl and without --part");
    return kl_gate_prepare(&request->gate, request->source, &request->calibration.text,
                           job->resources, err);
}

/* Everything that can be refused without long work, and without writing a byte. */
static int prepare(struct job *job, struct error *err)
{
    const struct write_request *request = job->request;

    if (resolve_target(&job->options, job->reporter, err) || open_source(job, err) ||
        check_no_overlap(request->destination, job->source, &job->side, err) ||
        check_outside_output(request->calibration.statistics_path, request->destination, err) ||
        check_outside_output(request->calibration.text.path, request->destination, err) ||
        check_outside_output(request->gate.text_path, request->destination, err) ||
        prepare_gate(job, err))
        return -1;
    choose_defaults(&job->options, request, job->source, job->reporter);

    if (prepare_calibration(job, err))
        return -1;
    warn_of_missing_tensors(job);
    if (make_plan(job, err) || open_destination(job, err) || check_memory(job, err))
        return -1;

    if (!job->result->was_finished && check_writable(request->destination, err))
        return -1;
    struct error shortage = { 0 };
    if (!request->is_dry_run)
        return check_room(job, err) ? -1 : plan_downloads(job, err);
    if (check_room(job, &shortage) || plan_downloads(job, &shortage))
        report_warning(job->reporter, "%s", shortage.message);
    return 0;
}

static bool source_has_changed(const struct job *job)
{
    struct error ignored = { 0 };
    const struct statistics *statistics = job->calibration.statistics;
    bool changed = checkpoint_check_unchanged(job->source, &ignored) ||
                   (statistics && checkpoint_check_unchanged(statistics->file, &ignored));

    for (size_t i = 0; i < job->side.count; i++)
        changed = changed || input_check_unchanged(&job->side.files[i].file, &ignored);
    return changed;
}

static int execute(struct job *job, struct error *err)
{
    struct execution execution = { job->plan, job->deliveries, &job->resources->kernels,
                                   job->result->workers, job->reporter };
    return executor_run(&execution, err);
}

/* Whichever part finds every receipt publishes. */
static int finish_part(struct job *job, struct error *err)
{
    destination_await_turn(&job->destination);
    job->deliveries = deliveries_make(&job->destination, job->plan);
    job->result->missing_shards = deliveries_take_rest(job->deliveries, job->plan);
    if (!job->deliveries[job->plan->files.count - 1].is_due)
        return 0;
    return execute(job, err) ? -1 : publish(&job->destination, job->plan, job->deliveries, err);
}

static int write_files(struct job *job, struct error *err)
{
    const struct write_result *result = job->result;
    bool is_part = job->request->part.count;

    find_pending(job);
    if (result->was_finished)
        return 0;
    if (!is_part && result->pending_bytes < result->disk_bytes)
        report_note(job->reporter, "continuing an earlier run, which wrote %s of %s",
                    size_text(result->disk_bytes - result->pending_bytes).text,
                    size_text(result->disk_bytes).text);
    if (result->pending_bytes &&
        (destination_unpublish(&job->destination, err) || execute(job, err)))
        return -1;
    return is_part ? finish_part(job, err)
                   : publish(&job->destination, job->plan, job->deliveries, err);
}

static void measure_compression(const struct job *job)
{
    struct stat status;

    for (size_t i = 0; i < job->plan->shard_count; i++)
        if (job->deliveries[i].is_compressed && stat(job->deliveries[i].path, &status) == 0) {
            job->result->compressed_bytes += status.st_size;
            job->result->uncompressed_bytes += job->deliveries[i].record.size;
        }
}

static int calibrate(struct job *job, struct error *err)
{
    struct calibration_step *step = &job->calibration.step;

    if (!awaits_calibration(job))
        return 0;
    step->setup.work_path = destination_run_path(&job->destination, WORK_NAME);
    step->setup.policy_for = policy_for;
    step->setup.context = job;
    if (calibration_step_run(step, destination_run_path(&job->destination, STATISTICS_NAME), err) ||
        use_own_statistics(job, err))
        return -1;
    /* More layers may have stayed float than the first plan allowed for. */
    find_pending(job);
    return check_room(job, err);
}

static int carry_out(struct job *job, struct error *err)
{
    const struct server *server = server_of(&job->options.target);
    unsigned folder_mode = 0777 & ~server->umask;

    if (server->umask)
        umask(server->umask);
    if (destination_claim(&job->destination, err))
        return -1;
    if (job->destination.lacks_locks)
        report_warning(job->reporter,
                       "%s: this file system has no locks, so make sure that no other command "
                       "writes here, but for the other parts of this one",
                       job->destination.path);
    if (server->umask && chmod(job->destination.path, folder_mode))
        report_warning(job->reporter, "%s: cannot set mode %o, which %s may demand",
                       job->destination.path, folder_mode, server->title);
    if (!calibrate(job, err) && !write_files(job, err))
        return 0;
    if (err->blame == BLAME_INPUT || source_has_changed(job))
        destination_abandon(&job->destination);
    return -1;
}

/* A folder that fails must not be served by mistake; but one that was finished may be in use. */
static int pass_gate(struct job *job, bool was_finished, struct error *err)
{
    const struct write_request *request = job->request;
    struct write_result *result = job->result;

    if (kl_gate_measure(&request->gate, request->source, request->destination, job->resources,
                        &result->kl, err))
        return -1;
    result->has_kl = true;
    if (result->kl <= request->gate.most)
        return 0;
    error_add(err, BLAME_SYSTEM,
              "%s: its KL of %g is over --max-kl %g; try --method best, or more bits",
              request->destination, result->kl, request->gate.most);
    if (was_finished || destination_unpublish(&job->destination, err))
        return -1;
    return fail(err, "the folder has no " CONFIG_NAME ", so that no server loads it; to accept it, "
                     "run the same command with a higher --max-kl, which keeps the shards");
}

int write_model(const struct write_request *request, const struct resources *resources,
                struct write_result *result, struct error *err)
{
    struct job job = { .request = request,
                       .resources = resources,
                       .reporter = resources->reporter,
                       .result = result,
                       .options = request->options };
    double start = host_seconds();

    *result = (struct write_result){ 0 };
    int status = prepare(&job, err);
    bool was_finished = result->was_finished;
    if (!status && !request->is_dry_run && !was_finished)
        status = carry_out(&job, err);
    if (!status && !request->is_dry_run && request->gate.is_set)
        status = pass_gate(&job, was_finished, err);
    if (!status && !request->is_dry_run && job.calibration.encoded)
        status = remove_file(destination_run_path(&job.destination, WORK_NAME), err);
    if (!status)
        measure_compression(&job);
    result->is_upper_bound = !status && awaits_calibration(&job);
    if (result->is_upper_bound)
        calibration_step_estimate(&job.calibration.step);
    result->calibration = job.calibration.step.report;
    result->seconds = host_seconds() - start;

    destination_close(&job.destination);
    plan_free(job.plan);
    free(job.options.raises.items);
    calibration_free(&job.calibration);
    side_files_close(&job.side);
    checkpoint_close(job.source);
    arena_free(&job.arena);
    return status;
}
