/* What `quantize` knows of the model's activations: nothing, a statistics file, or a calibration
 * that is still to be run. */
#pragma once

#include "src/job/calibration_step.h"
#include "src/plan/plan.h"

struct evidence_request {
    const char *statistics_path;
    struct text_request text;
    bool has_text_flags;
    bool is_split; /* by --part */
};

/* Starts zeroed. */
struct evidence {
    struct model *model; /* NULL if the options need no statistics */
    uint64_t model_hash;
    struct statistics *statistics; /* NULL until there are some */
    struct calibration_step step;  /* unless the user gave them */
    bool is_own;                   /* whether that step is prepared */

    /* For --method best. */
    struct bases bases;
    struct work_file work; /* open once it is whole, unless the output is */
};

/* Settles options->method, and checks all that calibration would need. Free the evidence even
 * after a failure. */
int evidence_gather(struct evidence *evidence, const struct checkpoint *source, bool has_adapter,
                    struct plan_options *options, const struct evidence_request *request,
                    const struct resources *resources, struct error *err);
int evidence_load(struct evidence *evidence, const char *path, struct error *err);

/* Runs the step. `plan` is the one from before calibration. */
int evidence_calibrate(struct evidence *evidence, const struct plan *plan,
                       const char *statistics_path, const char *work_path, struct error *err);

/* Identifies the statistics, even before they are made; 0 if none are used. */
uint64_t evidence_hash(const struct evidence *evidence);
void evidence_free(struct evidence *evidence);
