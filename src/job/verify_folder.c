#include "src/job/verify_folder.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/seekable.h"
#include "src/model/model.h"
#include "src/verify/checksums.h"
#include "src/verify/files.h"
#include "src/verify/rules.h"
#include "src/verify/values.h"

struct job {
    struct checkpoint *checkpoint;
    struct target target;
    struct team team;
    struct verify_result *result;
    struct findings *findings;
};

/* Threads find problems in any order. */
static void sort_problems(struct findings *findings, size_t first)
{
    size_t count = findings->of[FINDING_PROBLEM].count;

    if (count > first)
        sort_names(findings->of[FINDING_PROBLEM].items + first, count - first);
}

/* For the families that we know: every tensor that the config calls for, in its shape. */
static void check_against_config(const struct job *job)
{
    struct architecture architecture;
    struct error err = { 0 }, unknown = { 0 };

    if (architecture_read(&architecture, job->checkpoint, &unknown) == 0)
        model_check(job->checkpoint, &err);
    findings_take(job->findings, FINDING_PROBLEM, &err);
}

static void check_tensors(const struct job *job)
{
    struct checkpoint *checkpoint = job->checkpoint;
    size_t known = job->findings->of[FINDING_PROBLEM].count;
    struct layer_set layers = { 0 };
    struct error err = { 0 };

    if (checkpoint_assemble(checkpoint, &err)) {
        /* Our own reader says again, less aptly, what the rules have found. */
        if (err.is_unsupported)
            findings_take(job->findings, FINDING_DOUBT, &err);
        else if (!known)
            findings_take(job->findings, FINDING_PROBLEM, &err);
        size_t first = job->findings->of[FINDING_PROBLEM].count;
        check_scales_by_name(checkpoint, &job->team, job->findings);
        sort_problems(job->findings, first);
        return;
    }
    /* Transposed experts load, though we cannot split them. */
    layers_find(&layers, checkpoint, &err);
    check_values(checkpoint, &layers, &job->team, job->findings);
    sort_problems(job->findings, known);
    check_against_config(job);
    layers_free(&layers);
}

/* Returns whether the shards could be read. */
static bool check_contents(struct job *job)
{
    struct checkpoint *checkpoint = job->checkpoint;
    struct error err = { 0 };

    if (checkpoint_read_config(checkpoint, &err) == 0 && !checkpoint->config)
        problem(job->findings, "%s has no " CONFIG_NAME "; copy it from the model's release",
                checkpoint->folder);
    findings_take(job->findings, FINDING_PROBLEM, &err);

    bool has_dialect =
        !dialect_read(&checkpoint->dialect, checkpoint->folder, checkpoint->config, &err);
    if (err.is_unsupported)
        doubt(job->findings, "the quantized layers were not checked, for this reason:");
    findings_take(job->findings, err.is_unsupported ? FINDING_DOUBT : FINDING_PROBLEM, &err);
    job->result->format = checkpoint->dialect.format;
    if (shards_open_folder(&checkpoint->shards, checkpoint->folder, &err)) {
        findings_take(job->findings, FINDING_PROBLEM, &err);
        return false;
    }
    job->result->tensors = checkpoint->shards.tensors.count;
    if (has_dialect) {
        check_rules(&(struct folder_view){ checkpoint->folder, checkpoint->config,
                                           &checkpoint->dialect, &checkpoint->shards, &job->target,
                                           job->findings });
        check_tensors(job);
    }
    if (checkpoint->shards.shards[0].file.seekable)
        doubt(job->findings,
              "the shards are compressed; a server needs them unpacked with `zstd -d`");
    checkpoint_spare_cache(checkpoint);
    if (checkpoint->shards.misindexed.count)
        problem(job->findings, "the index omits or misplaces %s; write it again from the shards",
                checkpoint->shards.misindexed.text);
    return true;
}

int verify_folder(const char *path, struct target target, const struct resources *resources,
                  struct verify_result *result, struct error *err)
{
    size_t scratch = MAX(CHECKSUM_SCRATCH, (size_t)VALUES_SCRATCH);
    struct job job = { .target = target, .result = result, .findings = &result->findings };
    uint64_t peak;

    if (!is_folder(path))
        return refuse(err, "%s: %s; give a model's folder", path,
                      path_exists(path) ? "not a folder" : "no such folder");
    unsigned workers = workers_within(
        resources,
        (struct memory_need){
            0, team_worker_bytes(scratch) + seekable_thread_bytes_for(WINDOW_BYTES), UINT_MAX },
        &peak, err);
    job.checkpoint = workers ? checkpoint_locate(path, err) : NULL;
    if (!job.checkpoint)
        return -1;
    const char *folder = job.checkpoint->folder;
    target_resolve(&job.target, FORMAT_NONE);
    job.team = team_make(workers, scratch, &resources->kernels);

    const struct shard_set *shards = check_contents(&job) ? &job.checkpoint->shards : NULL;
    check_files(folder, shards, &job.target, job.findings);
    result->has_manifest =
        path_exists(arena_printf(&job.checkpoint->arena, "%s/" MANIFEST_NAME, folder));
    if (result->has_manifest)
        result->checked_bytes =
            check_checksums(folder, shards, &job.team, resources->reporter, job.findings);
    team_free(&job.team);
    checkpoint_close(job.checkpoint);
    return 0;
}
