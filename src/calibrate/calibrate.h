/* Runs a model over samples, and writes its statistics file. */
#pragma once

#include "src/calibrate/statistics.h"
#include "src/model/forward.h"

/* Adds one-token samples: the usual openers, and tokens from all over the text. The first token of
 * a sequence behaves unlike any other and matters most, and a few long samples have few of them. */
void calibration_add_leaders(struct sample_set *samples);

struct calibration {
    const struct model *model;
    const struct sample_set *samples;
    struct provenance provenance;
    const char *path;
    const char *spill_folder; /* NULL keeps the hidden states in memory */
    unsigned workers;
    const struct kernels *kernels;
    struct reporter *reporter;
};

struct run_cost calibration_cost_of(const struct model *model, const struct sample_set *samples);
int calibration_run(const struct calibration *calibration, struct error *err);
