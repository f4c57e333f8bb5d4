/* Puts a statistics file to use: which tensors take which divisors, and the static input grids. */
#pragma once

#include "src/plan/plan.h"

/* Fills in the linears' folds and grids, and plan->vector_folds. */
void assign_folds(struct plan *plan, struct reporter *reporter);
