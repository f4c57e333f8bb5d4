/* Runs several routed experts at once, each in a lane with a share of the pool. The outputs of a
 * wave of experts wait until it ends, and are then added in the experts' order. */
#pragma once

#include "src/model/forward.h"

/* How many routed experts so many workers should run at once; and room for that, for a run of so
 * many tokens. */
unsigned expert_lanes_for(const struct model *model, unsigned workers);
void forward_size_add_lanes(struct forward_size *size, const struct model *model, size_t tokens,
                            unsigned lanes);

/* Calls `task` for each expert of forward->queue. The error is that of the first that fails. */
int run_expert_waves(struct forward *forward, expert_task *task, void *context, struct error *err);
