/* Runs a model over samples, and writes its statistics file; for --method best, its work file too.
 */
#pragma once

#include "src/calibrate/rotations.h"
#include "src/calibrate/statistics_writer.h"
#include "src/model/forward.h"
#include "src/policy/policy.h"

struct calibration_setup {
    const struct model *model;
    const struct sample_set *samples;
    struct provenance provenance;
    const char *path;
    const char *spill_folder; /* NULL keeps the hidden states in memory */
    unsigned workers;
    bool has_parallel_experts;
    const struct kernels *kernels;
    struct reporter *reporter;

    /* For --method best; else NULL. */
    const struct rotations *rotations;
    const struct policy *policy;
    const char *work_path;
};

/* By the setup's model, samples and rotations, if so many experts are worked on at once. */
struct run_cost calibration_cost_of(const struct calibration_setup *setup,
                                    unsigned experts_at_once);

/* Continues after the last layer that an earlier run finished. */
int calibration_run(const struct calibration_setup *setup, struct error *err);
