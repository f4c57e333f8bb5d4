#include "src/verify/contents.h"

#include "formats/run_folder.h"
#include "src/model/model.h"
#include "src/verify/rules.h"
#include "src/verify/values.h"

struct job {
    struct checkpoint *checkpoint;
    const struct team *team; /* or NULL */
    struct findings *findings;
};

/* Threads find problems in any order. */
static void sort_problems(struct findings *findings, size_t first)
{
    size_t count = findings->of[FINDING_PROBLEM].count;

    if (count > first)
        sort_names(findings->of[FINDING_PROBLEM].items + first, count - first);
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
        if (job->team)
            check_scales_by_name(checkpoint, job->team, job->findings);
        sort_problems(job->findings, first);
        return;
    }
    /* Transposed experts load, though we cannot split them. */
    layers_find(&layers, checkpoint, &err);
    if (job->team)
        check_values(checkpoint, &layers, job->team, job->findings);
    sort_problems(job->findings, known);
    err = (struct error){ 0 };
    model_check(checkpoint, &err);
    findings_take(job->findings, FINDING_PROBLEM, &err);
    layers_free(&layers);
}

bool check_contents(struct checkpoint *checkpoint, struct target *target, const struct team *team,
                    struct findings *findings)
{
    struct error err = { 0 };

    /* The shards that an unfinished run lacks are not to be downloaded. */
    if (!path_exists(arena_printf(&checkpoint->arena, "%s/" CONFIG_NAME, checkpoint->folder)) &&
        check_run_finished(checkpoint->folder, &err)) {
        findings_take(findings, FINDING_PROBLEM, &err);
        return false;
    }
    if (checkpoint_read_config(checkpoint, &err) == 0 && !checkpoint->config)
        problem(findings, "%s has no " CONFIG_NAME "; copy it from the model's release",
                checkpoint->folder);
    findings_take(findings, FINDING_PROBLEM, &err);

    bool has_dialect =
        !dialect_read(&checkpoint->dialect, checkpoint->folder, checkpoint->config, &err);
    target_resolve(target, target->device ? checkpoint->dialect.format : FORMAT_NONE);
    if (err.is_unsupported)
        doubt(findings, "the quantized layers were not checked, for this reason:");
    findings_take(findings, err.is_unsupported ? FINDING_DOUBT : FINDING_PROBLEM, &err);
    if (shards_open_folder(&checkpoint->shards, checkpoint->folder, &err)) {
        findings_take(findings, FINDING_PROBLEM, &err);
        return false;
    }
    if (has_dialect) {
        check_rules(&(struct folder_view){ checkpoint->folder, checkpoint->config,
                                           &checkpoint->dialect, &checkpoint->shards, target,
                                           findings });
        check_tensors(&(struct job){ checkpoint, team, findings });
    }
    if (checkpoint->shards.shards[0].file.seekable)
        doubt(findings, "the shards are compressed; a server needs them unpacked with `zstd -d`");
    checkpoint_spare_cache(checkpoint);
    if (checkpoint->shards.misindexed.count)
        problem(findings, "the index omits or misplaces %s; write it again from the shards",
                checkpoint->shards.misindexed.text);
    return true;
}
