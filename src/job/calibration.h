/* What `quantize` knows of the model's activations: nothing, a statistics file, or a calibration
 * that is still to be run. */
#pragma once

#include "src/job/calibration_step.h"
#include "src/plan/plan.h"

struct calibration_request {
    const char *statistics_path;
    struct text_request text;
    unsigned save_seconds;
    bool has_text_flags;
    bool is_split; /* by --part */
};

/* Starts zeroed. */
struct calibration {
    struct model *model; /* NULL if the options need no statistics */
    uint64_t model_hash;
    struct statistics *statistics; /* NULL until there are some */
    struct calibration_step step;  /* unless the user gave them */
    bool is_own;                   /* whether that step is prepared */

    /* For --method best. */
    struct rotations rotations;
    struct checkpoint *encoded; /* the work file, once it is whole, unless the output is */
};

/* Settles options->method, and checks all that calibration would need. Free the calibration even
 * after a failure. */
int calibration_prepare(struct calibration *calibration, const struct checkpoint *source,
                        bool has_adapter, struct plan_options *options,
                        const struct calibration_request *request,
                        const struct resources *resources, struct error *err);
int calibration_load(struct calibration *calibration, const char *path, struct error *err);

/* About how large the work file gets. */
uint64_t calibration_work_bytes(const struct plan *plan);

/* Identifies the statistics, even before they are made; 0 if none are used. */
uint64_t calibration_hash(const struct calibration *calibration);
void calibration_free(struct calibration *calibration);
