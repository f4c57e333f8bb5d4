/* Measures the sensitivity of each fused group. A little text, the probe, runs through the model
 * once as it is, and once more for each group, with noise in that group's input. A copy branches
 * off at its group's sublayer, and all go on together, so the weights are read once. */
#pragma once

#include "quant/sensitivity.h"
#include "src/calibrate/setup.h"

/* What it takes, beside the pool and the workers of the calibration. */
struct run_cost probes_cost(const struct calibration_setup *setup, unsigned lanes);

/* Fills in one for each of the model's groups. */
int probes_measure(const struct calibration_setup *setup, struct forward *forward,
                   struct sensitivity *sensitivities, struct error *err);
