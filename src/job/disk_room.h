/* Whether the disk, its permissions and the file-size limit allow what a run has yet to write. */
#pragma once

#include "src/stream/publish.h"

struct room_request {
    const struct plan *plan;
    const struct delivery *deliveries;
    uint64_t calibration_bytes, work_file_bytes;
};

int check_disk_room(const struct room_request *request, struct destination *destination,
                    struct reporter *reporter, struct error *err);
