/* Quantizing an INT8 model to another format moves its codes; it does not round them again. */
#pragma once

#include "src/plan/plan.h"

/* Whether the source has INT8 weights; and whether some of those have static input scales. */
bool is_int8_source(const struct checkpoint *source);
bool has_static_layers(const struct checkpoint *source);

/* Starts a layer's decision from what the source made of it. */
int repack_linear(const struct plan *plan, const struct linear *linear, struct error *err);

/* Says what the output keeps of a quantized source, and what it does not. */
void report_source_changes(const struct plan *plan, struct reporter *reporter);

/* Whether the settings of an Ascend source's description hold for the output too. */
bool carries_settings(const struct plan *plan);
