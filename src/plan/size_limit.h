/* Settles which groups a plan raises: as many as --max-size has room for, or else the default's. */
#pragma once

#include "src/plan/planner.h"

/* Sets `options->raises`, which are those of the inputs. It goes by the plan before calibration,
 * whose size is an upper bound: --method best needs the raises by then. `sensitivities` is as for
 * raises_within(). */
int settle_raises(struct plan_options *options, struct plan_inputs inputs,
                  const struct table *sensitivities, struct arena *arena, struct error *err);

/* For the plan that follows. */
int check_size_limit(const struct plan *plan, struct error *err);
