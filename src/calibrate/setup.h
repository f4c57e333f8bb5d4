/* What a calibration is given, and what that will take of memory and time. */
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

/* These two go by the setup's model, samples and rotations alone. */
struct forward_size calibration_size_of(const struct calibration_setup *setup, unsigned workers,
                                        unsigned experts_at_once);
struct run_cost calibration_cost_of(const struct calibration_setup *setup,
                                    unsigned experts_at_once);
