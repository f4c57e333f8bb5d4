/* Runs a model over samples, and writes its statistics file; for --method best, its work file too.
 */
#pragma once

#include "src/calibrate/setup.h"

/* Continues after the last layer that an earlier run finished. */
int calibration_run(const struct calibration_setup *setup, struct error *err);
