/* The job behind `calibrate`. */
#pragma once

#include "src/job/calibration_step.h"

struct calibrate_request {
    const char *source, *statistics_path;
    struct text_request text;
    bool is_dry_run, measures_closely;
    enum dtype precision; /* DTYPE_NONE: the fastest */
    unsigned save_seconds;
};

struct calibrate_result {
    struct calibration_report calibration;
    bool was_finished; /* the file was there already, from this model and this text */
};

int calibrate_model(const struct calibrate_request *request, const struct resources *resources,
                    struct calibrate_result *result, struct error *err);
