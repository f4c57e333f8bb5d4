/* The quantization_config of the compressed-tensors format, read and written. */
#pragma once

#include "formats/dialect.h"
#include "formats/format.h"
#include "quant/scheme.h"

int compressed_tensors_read(struct dialect *dialect, struct error *err);
struct claim compressed_tensors_claim(const struct dialect *dialect, const char *module);

/* Adds a quantization_config with no groups yet, and returns it. */
json_object *compressed_tensors_begin(json_object *config);

/* Adds a group for a scheme, and returns its empty `targets`. Only static inputs can have zero
 * points. */
json_object *compressed_tensors_add_group(json_object *rules, const struct scheme *scheme,
                                          bool has_zero_points);
