#include "src/job/disk_room.h"

#include <inttypes.h>
#include <sys/resource.h>

#include "src/job/resources.h"
#include "src/stream/output.h"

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

int check_disk_room(const struct room_request *request, struct destination *destination,
                    struct reporter *reporter, struct error *err)
{
    uint64_t needed = request->calibration_bytes + request->work_file_bytes, packed = 0;

    if (check_file_size(destination_run_path(destination, WORK_NAME), request->work_file_bytes,
                        "--method smooth", err))
        return -1;
    for (size_t i = 0; i < request->plan->files.count; i++) {
        const struct delivery *delivery = &request->deliveries[i];
        uint64_t size = output_padded_size(delivery->record.size);
        if (!delivery->is_due)
            continue;
        if (check_file_size(delivery->path, size, "a smaller --max-shard-size", err))
            return -1;
        /* Whole blocks, and its share of the receipts and the manifest. */
        needed += round_up(size, 4 * KIB) + 8 * KIB + 64 * window_count(size);
        packed += delivery->is_compressed ? size : 0;
    }
    /* A finished folder may be read-only. */
    if (needed &&
        (check_writable(destination->path, err) || check_writable(destination->run_folder, err)))
        return -1;
    uint64_t room = destination_free_bytes(destination);

    /* No trained weights that we have seen compress by a third. */
    if (needed <= room || needed - packed / 3 > room)
        return check_space(destination->path, needed, room, err);
    report_warning(reporter, "%s: %s are free, which will do only if %s compress that far",
                   destination->path, size_text(room).text, size_text(needed).text);
    return 0;
}
