#include "src/job/calibrate_model.h"

#include <libgen.h>
#include <string.h>

#include "formats/run_folder.h"
#include "src/calibrate/fingerprint.h"
#include "src/calibrate/resume_point.h"
#include "src/calibrate/statistics_report.h"
#include "src/job/downloads.h"
#include "src/stream/separation.h"

struct job {
    struct arena arena;
    const struct calibrate_request *request;
    const struct resources *resources;
    struct checkpoint *source;
    struct model *model;
    struct calibration_step step;
};

static int check_path(struct job *job, struct error *err)
{
    const char *path = job->request->statistics_path;

    if (is_folder(path) || ends_with(path, "/"))
        return refuse(err,
                      "%s: is a folder; name a file for the statistics, such as stats.safetensors",
                      path);
    if (path_exists(path) && !is_statistics_file(path))
        return refuse(err, "%s: exists and is not a statistics file; choose another name", path);
    return check_outside_source(path, job->source, err);
}

/* Whether the file holds this job's result. If so, says what the user should know of it. */
static bool review_result(const struct job *job)
{
    const struct provenance *wanted = &job->step.setup.provenance;
    struct error ignored = { 0 };
    struct statistics *found =
        statistics_open(job->request->statistics_path, job->model, wanted->model_hash, &ignored);
    bool is_same = found && found->text_hash == wanted->text_hash &&
                   (found->measures_closely || !wanted->measures_closely) &&
                   (!job->request->precision ||
                    statistics_precision(job->request->statistics_path) == wanted->precision);

    if (is_same)
        statistics_report(found, job->resources->reporter);
    statistics_close(found);
    return is_same;
}

/* Another calibration's layers are not ours to drop. A resume point with no unfinished file beside
 * it is what a kill left at the very end. */
static int check_leftovers(struct job *job, bool was_finished, struct error *err)
{
    const char *path = job->request->statistics_path;
    const char *resume_point = arena_printf(&job->arena, "%s" RESUME_SUFFIX, path);

    if (path_exists(arena_printf(&job->arena, "%s" PARTIAL_SUFFIX, path)))
        return was_finished
                   ? 0
                   : resume_point_check_origin(resume_point, &job->step.setup.provenance, err);
    return was_finished && !job->request->is_dry_run && path_exists(resume_point)
               ? remove_file(resume_point, err)
               : 0;
}

/* What an earlier run left is kept or replaced, so it counts as room. */
static int check_room(struct job *job, const char *folder, struct error *err)
{
    static const char *const suffixes[] = { PARTIAL_SUFFIX, RESUME_SUFFIX,
                                            RESUME_SUFFIX PARTIAL_SUFFIX };
    uint64_t room = free_bytes_at(folder);

    for (size_t i = 0; i < COUNT_OF(suffixes) && room != UINT64_MAX; i++)
        room += bytes_on_disk(
            arena_printf(&job->arena, "%s%s", job->request->statistics_path, suffixes[i]));
    return check_space(folder, job->step.report.disk_bytes, room, err);
}

/* An unfinished run may have been begun on another kind of processor. */
static enum precision precision_for(struct job *job)
{
    const struct calibrate_request *request = job->request;
    const char *partial = arena_printf(&job->arena, "%s" PARTIAL_SUFFIX, request->statistics_path);

    if (!request->precision &&
        path_exists(arena_printf(&job->arena, "%s" RESUME_SUFFIX, request->statistics_path)) &&
        is_statistics_file(partial))
        return statistics_precision(partial);
    return choose_precision(request->precision);
}

static int run(struct job *job, struct calibrate_result *result, struct error *err)
{
    const struct calibrate_request *request = job->request;
    const char *folder = dirname(arena_printf(&job->arena, "%s", request->statistics_path));
    uint64_t hash;

    job->step.setup.provenance.measures_closely = request->measures_closely;
    job->step.setup.provenance.precision = precision_for(job);
    job->step.setup.save_seconds = request->save_seconds;
    job->source = checkpoint_open(request->source, err);
    job->model = job->source ? model_open(job->source, err) : NULL;
    if (job->model)
        shards_report(&job->source->shards, job->resources->reporter);
    if (!job->model || check_path(job, err) || model_fingerprint(job->model, &hash, err) ||
        calibration_step_prepare(&job->step, job->model, hash, &request->text, job->resources, err))
        return -1;
    result->was_finished = review_result(job);
    if (check_leftovers(job, result->was_finished, err))
        return -1;
    if (result->was_finished) {
        job->step.report.precision = statistics_precision(request->statistics_path);
        return 0;
    }
    if (check_writable(folder, err) ||
        prepare_runs(job->model, CALIBRATION_PASSES, job->resources->reporter, err))
        return -1;
    if (request->is_dry_run) {
        calibration_step_estimate(&job->step);
        return 0;
    }
    if (check_room(job, folder, err) || make_folders(folder, err) ||
        calibration_step_run(&job->step, request->statistics_path, err))
        return -1;
    return review_result(job)
               ? 0
               : fail(err, "%s: does not read back; check the disk", request->statistics_path);
}

int calibrate_model(const struct calibrate_request *request, const struct resources *resources,
                    struct calibrate_result *result, struct error *err)
{
    struct job job = { .request = request, .resources = resources };
    int status = run(&job, result, err);

    result->calibration = job.step.report;
    calibration_step_free(&job.step);
    model_close(job.model);
    checkpoint_close(job.source);
    arena_free(&job.arena);
    return status;
}
