/* Where a calibration has got to: the hidden states after its last whole layer. */
#pragma once

#include "src/calibrate/statistics_writer.h"
#include "src/calibrate/work_file.h"
#include "src/model/states.h"

struct bookmark {
    uint64_t blocks;       /* that are done */
    struct work_mark work; /* --method best's work file, by then */
};

/* `buffer` has room for some tokens' states. */
int bookmark_save(const char *path, const struct provenance *provenance, struct bookmark bookmark,
                  const struct states *states, struct matrix buffer, struct error *err);

/* Returns no blocks, and leaves the states undefined, unless the file is whole and from this very
 * calibration. */
struct bookmark bookmark_load(const char *path, const struct provenance *provenance,
                              struct states *states, struct matrix buffer);

/* Refuses if the file is the bookmark of another model or text. */
int bookmark_check_origin(const char *path, const struct provenance *provenance, struct error *err);
