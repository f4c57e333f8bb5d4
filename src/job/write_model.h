/* The job behind `convert` and `quantize`: open, plan, stream, publish. */
#pragma once

#include "src/job/calibration.h"
#include "src/job/kl_gate.h"
#include "src/job/write_result.h"

struct write_request {
    const char *source, *destination;
    struct plan_options options;
    struct calibration_request calibration;
    struct kl_gate gate;
    struct part part;
    bool is_dry_run, force;
};

/* Free the result even after a failure. */
int write_model(const struct write_request *request, const struct resources *resources,
                struct write_result *result, struct error *err);
