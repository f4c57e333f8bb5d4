/* Quantizing an INT8 model to another format moves its codes; it does not round them again. */
#pragma once

#include "src/plan/plan.h"

/* Whether the source has INT8 weights; and whether some of those have static input scales. */
bool is_int8_source(const struct checkpoint *source);
bool has_static_layers(const struct checkpoint *source);

/* Starts a layer's decision from what the source made of it. */
int repack_layer(const struct plan *plan, const struct layer *layer, struct error *err);

/* Whether each row of the tensor is INT8 codes with one scale. */
bool has_row_codes(const struct tensor *tensor);
