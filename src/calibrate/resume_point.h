/* Where a calibration has got to: the hidden states after its last whole layer. */
#pragma once

#include "src/calibrate/statistics_writer.h"
#include "src/calibrate/work_file.h"
#include "src/model/states.h"

struct resume_point {
    uint64_t sublayers;    /* that are done */
    struct work_mark work; /* --method best's work file, by then */
};

/* `buffer` has room for some tokens' states, or is those states. */
int resume_point_save(const char *path, const struct provenance *provenance,
                      struct resume_point point, const struct states *states, struct matrix buffer,
                      struct error *err);

/* Returns no sublayers, and leaves the states undefined, unless the file is whole and from this
 * very calibration. */
struct resume_point resume_point_load(const char *path, const struct provenance *provenance,
                                      struct states *states, struct matrix buffer);

/* Refuses if the file is the resume point of another model or text. */
int resume_point_check_origin(const char *path, const struct provenance *provenance,
                              struct error *err);
