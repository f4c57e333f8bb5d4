/* Runs a model over samples, and writes its statistics file. */
#pragma once

#include "src/calibrate/search.h"
#include "src/calibrate/statistics_writer.h"
#include "src/calibrate/work_file.h"
#include "src/model/forward.h"

/* What --method best adds to calibration. It gets each input in the place's new basis. */
struct refiner {
    const struct bases *bases;
    const char *work_path;
    /* The work file is not empty if an earlier run is being continued. */
    int (*begin)(struct refiner *self, const struct team *team, struct work_writer *work,
                 struct error *err);
    /* Each row of x is scaled so that its squared error is what matters. */
    void (*see)(struct refiner *self, const struct place *place, struct matrix x);
    int (*finish_place)(struct refiner *self, const struct place *place,
                        const struct search_result *found, struct error *err);
    int (*finish_block)(struct refiner *self, const struct block *block, struct error *err);
};

struct calibration {
    const struct model *model;
    const struct sample_set *samples;
    struct provenance provenance;
    struct refiner *refiner; /* or NULL */
    const char *path;
    const char *spill_folder; /* NULL keeps the hidden states in memory */
    unsigned workers;
    const struct kernels *kernels;
    struct reporter *reporter;
};

struct run_cost calibration_cost_of(const struct model *model, const struct sample_set *samples);

/* Continues after the last layer that an earlier run finished. */
int calibration_run(const struct calibration *calibration, struct error *err);
