/* Quantizing an INT8 model to another format moves its codes; it does not round them again. */
#pragma once

#include "src/plan/plan.h"

/* Says what the output keeps of a quantized source, and what it does not. */
void report_source_changes(const struct plan *plan, struct reporter *reporter);

/* Whether the settings of an Ascend source's description hold for the output too. */
bool carries_settings(const struct plan *plan);
