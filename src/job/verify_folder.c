#include "src/job/verify_folder.h"

#include "base/input.h"
#include "formats/hub/hub.h"
#include "src/job/downloads.h"
#include "src/verify/verify.h"

/* After the headers, so that the workers get the memory that those leave. */
static int check_data(const struct checkpoint *checkpoint, const struct shard_set *shards,
                      const struct resources *resources, struct verify_result *result,
                      struct error *err)
{
    struct memory_need need = { checkpoint->tensors.count * KIB / 4,
                                team_worker_bytes(VERIFY_SCRATCH) +
                                    seekable_thread_bytes_for(WINDOW_BYTES) };
    uint64_t peak;
    unsigned workers = workers_within(resources, need, &peak, err);

    if (!workers)
        return -1;
    struct team team = team_make(workers, VERIFY_SCRATCH, &resources->kernels);
    if (shards)
        check_values(checkpoint, &team, &result->findings);
    if (result->has_manifest)
        result->checked_bytes = check_checksums(checkpoint->folder, shards, &team,
                                                resources->reporter, &result->findings);
    team_free(&team);
    return 0;
}

int verify_folder(const char *path, struct target target, const struct resources *resources,
                  struct verify_result *result, struct error *err)
{
    struct findings *findings = &result->findings;

    if (!is_folder(hub_local_path(path)))
        return refuse(err, "%s: %s; give a model's folder", path,
                      path_exists(path) ? "not a folder" : "no such folder");
    target_report_assumption(&target, resources->reporter);
    struct checkpoint *checkpoint = checkpoint_locate(path, err);
    if (!checkpoint)
        return -1;

    const struct shard_set *shards = check_folder(checkpoint, &target, findings);
    result->format = checkpoint->dialect.format;
    result->engine = target.engine;
    result->tensors = shards ? shards->tensors.count : 0;
    result->has_manifest =
        path_exists(arena_printf(&checkpoint->arena, "%s/" MANIFEST_NAME, checkpoint->folder));
    if (!result->has_manifest)
        unchecked(findings, "the weights' bytes: there is no manifest, so damage would not show");
    if (!target.engine)
        unchecked(findings, "the rules of a server and a device; add --engine or --device");

    bool failed = (shards && download_whole(checkpoint, resources->reporter, err)) ||
                  check_data(checkpoint, shards, resources, result, err);
    checkpoint_close(checkpoint);
    return failed ? -1 : 0;
}
