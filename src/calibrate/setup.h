/* What a calibration is given, and what that will take of memory and time. */
#pragma once

#include "src/calibrate/rotations.h"
#include "src/calibrate/statistics_writer.h"
#include "src/model/expert_waves.h"
#include "src/policy/policy.h"

struct calibration_setup {
    const struct model *model;
    const struct sample_set *samples;
    struct provenance provenance;
    const char *path;
    const char *spill_folder; /* NULL keeps the hidden states in memory */
    unsigned workers;
    unsigned lanes;        /* routed experts that run at once */
    unsigned save_seconds; /* between resume points */
    bool saves_beside;     /* from a copy of the states, while the work goes on */
    bool packs_factors;    /* for GPTQ, which is then faster */
    const struct kernels *kernels;
    struct reporter *reporter;

    /* For --method best; else NULL. */
    const struct rotations *rotations;
    const char *work_path;

    /* Gives the policy once the groups are measured, or NULL on failure. The table has a struct
     * sensitivity under the name of each. */
    const struct policy *(*policy_for)(void *context, const struct table *sensitivities,
                                       struct error *err);
    void *context;
};

/* These two go by the setup's model, samples, provenance and rotations alone. */
struct forward_size calibration_size_of(const struct calibration_setup *setup, unsigned workers,
                                        unsigned lanes);
struct run_cost calibration_cost_of(const struct calibration_setup *setup, unsigned lanes);
