/* Calibration as a step of a job: its text, its budget, and running it. */
#pragma once

#include "src/calibrate/calibrate.h"
#include "src/job/resources.h"

/* Over the weights: the probes, and the calibration itself. */
enum { CALIBRATION_PASSES = 2 };

/* What it takes, or took. */
struct calibration_report {
    uint64_t samples, tokens; /* of the text, without the samples that we add */
    uint64_t memory_bytes;    /* an upper bound */
    uint64_t disk_bytes;      /* the statistics, and hidden states that are saved or spilled */
    enum precision precision;
    double seconds;
};

/* Starts zeroed. */
struct calibration_step {
    struct sample_set samples;
    struct calibration_setup
        setup; /* set its rotations, save_seconds and provenance's choices first */
    bool spills;
    struct run_cost cost;
    struct calibration_report report;
};

/* DTYPE_NONE asks for the faster one on this processor. */
enum precision choose_precision(enum dtype asked);

/* Loads the text and checks the memory. Free the step even after a failure. */
int calibration_step_prepare(struct calibration_step *step, const struct model *model,
                             uint64_t model_hash, const struct text_request *text,
                             const struct resources *resources, struct error *err);

/* Sets report.seconds from a brief measurement of this machine's matrix products. */
void calibration_step_estimate(struct calibration_step *step);

/* Hidden states that spill go in the folder of `path`. */
int calibration_step_run(struct calibration_step *step, const char *path, struct error *err);
void calibration_step_free(struct calibration_step *step);
