#include "src/verify/contents.h"

#include "formats/run_folder.h"
#include "src/model/model.h"
#include "src/verify/rules.h"

static void check_tensors(struct checkpoint *checkpoint, struct findings *findings)
{
    bool has_problems = findings->of[FINDING_PROBLEM].count;
    struct error err = { 0 };

    if (checkpoint_assemble(checkpoint, &err)) {
        /* Our own reader says again, less aptly, what the rules have found. */
        if (err.is_unsupported || !has_problems)
            findings_take(findings, err.is_unsupported ? FINDING_DOUBT : FINDING_PROBLEM, &err);
        unchecked(findings,
                  "whether every tensor is there and has its shape: not all of them could "
                  "be read");
        return;
    }
    if (!model_can_be_checked(checkpoint))
        unchecked(findings,
                  "whether every tensor is there and has its shape: requant does not know "
                  "this family, or config.json leaves out a size");
    model_check(checkpoint, &err);
    findings_take(findings, err.is_unsupported ? FINDING_DOUBT : FINDING_PROBLEM, &err);
}

bool check_contents(struct checkpoint *checkpoint, struct target *target, struct findings *findings)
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
    if (!has_dialect)
        unchecked(findings, "the tensors' names, shapes and scales, and the rules of servers");
    findings_take(findings, err.is_unsupported ? FINDING_DOUBT : FINDING_PROBLEM, &err);
    if (shards_open_folder(&checkpoint->shards, checkpoint->folder, &err)) {
        findings_take(findings, FINDING_PROBLEM, &err);
        return false;
    }
    if (has_dialect) {
        check_rules(&(struct folder_view){ checkpoint->folder, checkpoint->config,
                                           &checkpoint->dialect, &checkpoint->shards, target,
                                           findings, model_can_be_checked(checkpoint) });
        check_tensors(checkpoint, findings);
    }
    if (checkpoint->shards.shards[0].file.seekable)
        doubt(findings, "the shards are compressed; a server needs them unpacked with `zstd -d`");

    if (checkpoint->shards.misindexed.count)
        problem(findings, "the index omits or misplaces %s; write it again from the shards",
                checkpoint->shards.misindexed.text);
    if (checkpoint->shards.phantoms.count)
        doubt(findings, "the index lists %s, which no shard holds; write it again from the shards",
              checkpoint->shards.phantoms.text);
    if (checkpoint->shards.dispute)
        doubt(findings, "%s", checkpoint->shards.dispute);
    return true;
}
