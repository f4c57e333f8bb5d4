/* Puts a statistics file to use: which tensors take which divisors, and the static input grids. */
#pragma once

#include "src/plan/plan.h"

/* Fills in the layers' folds and grids, and plan->vector_folds. */
void assign_folds(struct plan *plan, struct reporter *reporter);

/* What the policy makes of a consumer, given its place's outcomes. */
struct decision decide_at(const struct plan *plan, const struct module *consumer,
                          const struct outcome *outcomes);

/* The goal of the consumer that is hardest to please; GOAL_COUNT if none is INT8. */
enum goal goal_at(const struct plan *plan, const struct place *place,
                  const struct outcome *outcomes);
