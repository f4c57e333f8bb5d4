/* Gives each layer its scheme. */
#pragma once

#include "src/plan/plan.h"

/* The widest row that is quantized; a worker holds one as F32. */
#define MAX_ROW_VALUES (1u << 20)

/* Fills in plan->decisions from the options. */
int schemes_choose(struct plan *plan, struct reporter *reporter, struct error *err);
