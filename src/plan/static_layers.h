/* Decides which of the layers that were to be static can be, and gives those their grids. */
#pragma once

#include "src/plan/plan.h"

/* A layer that a static grid would ruin, or that has none, becomes dynamic; or float, where the
 * server cannot mix the two. Before calibration, each down_proj is taken to be such a layer. */
void settle_static_layers(struct plan *plan, struct reporter *reporter);

/* What that makes of a consumer, given its place's outcomes. The plan may be from before
 * calibration. */
const struct scheme *settled_scheme(const struct plan *plan, const struct place *place,
                                    const struct module *consumer, const struct outcome *outcomes);
