/* --method best. Rotation and GPTQ need whole layers and their inputs, so each layer is finished
 * during calibration, as soon as the divisors of its columns and of its rows are known. */
#pragma once

#include "src/best/rework.h"
#include "src/calibrate/calibrate.h"
#include "src/plan/plan.h"

/* A block's input, a query latent, and the input of o_proj or of one down_proj. */
enum { SITE_INPUT, SITE_LATENT, SITE_INNER, OPEN_SITES };

struct finisher {
    struct refiner refiner; /* first, so that its callbacks find the rest */
    const struct model *model;
    const struct plan *plan;
    struct reporter *reporter;
    struct workshop shop;
    struct site sites[OPEN_SITES];
};

/* What it adds to calibration's cost. */
struct run_cost finisher_cost_of(const struct model *model, const struct sample_set *samples);

/* About how large the work file gets. */
uint64_t finisher_work_bytes(const struct plan *plan);

/* `plan` is the one from before calibration; `path` is the work file's. */
struct finisher finisher_make(const struct model *model, const struct bases *bases,
                              const struct plan *plan, const char *path, struct reporter *reporter);
void finisher_free(struct finisher *finisher);
