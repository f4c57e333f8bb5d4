#include "src/job/verify_folder.h"

#include "base/seekable.h"
#include "src/verify/checksums.h"
#include "src/verify/contents.h"
#include "src/verify/files.h"
#include "src/verify/values.h"

int verify_folder(const char *path, struct target target, const struct resources *resources,
                  struct verify_result *result, struct error *err)
{
    size_t scratch = MAX(CHECKSUM_SCRATCH, (size_t)VALUES_SCRATCH);
    struct memory_need need = {
        0, team_worker_bytes(scratch) + seekable_thread_bytes_for(WINDOW_BYTES), .uses_blas = false
    };
    struct findings *findings = &result->findings;
    uint64_t peak;

    if (!is_folder(path))
        return refuse(err, "%s: %s; give a model's folder", path,
                      path_exists(path) ? "not a folder" : "no such folder");
    unsigned workers = workers_within(resources, need, &peak, err);
    struct checkpoint *checkpoint = workers ? checkpoint_locate(path, err) : NULL;
    if (!checkpoint)
        return -1;
    const char *folder = checkpoint->folder;
    struct team team = team_make(workers, scratch, &resources->kernels);

    const struct shard_set *shards =
        check_contents(checkpoint, &target, &team, findings) ? &checkpoint->shards : NULL;
    result->format = checkpoint->dialect.format;
    result->engine = target.engine;
    result->tensors = shards ? shards->tensors.count : 0;
    check_files(folder, shards, &target, findings);
    result->has_manifest =
        path_exists(arena_printf(&checkpoint->arena, "%s/" MANIFEST_NAME, folder));
    if (result->has_manifest)
        result->checked_bytes =
            check_checksums(folder, shards, &team, resources->reporter, findings);
    team_free(&team);
    checkpoint_close(checkpoint);
    return 0;
}
