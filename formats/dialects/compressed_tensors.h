/* The quantization_config of the compressed-tensors format, read and written. */
#pragma once

#include "formats/dialects/dialect.h"

/* Adds a quantization_config with no groups yet, and returns it. */
json_object *compressed_tensors_begin(json_object *config);

/* Adds a group for a scheme, and returns its empty `targets`. Only static inputs can have zero
 * points. */
json_object *compressed_tensors_add_group(json_object *rules, const struct scheme *scheme,
                                          bool has_zero_points);

/* Says that the KV cache is FP8, with a scale for each layer's keys and one for its values. */
void compressed_tensors_add_cache(json_object *rules);

extern const struct packing compressed_tensors_int4;
