/* Gives each layer its scheme. */
#pragma once

#include "base/report.h"
#include "src/plan/options.h"
#include "src/source/layers.h"

/* The widest row that is quantized; a worker holds one as F32. */
#define MAX_ROW_VALUES (1u << 20)

/* Fills `schemes`, which has an entry for each layer. */
int schemes_choose(enum scheme *schemes, const struct layer_set *layers,
                   const struct checkpoint *source, const struct plan_options *options,
                   struct reporter *reporter, struct error *err);
