/* The quantization_config of the compressed-tensors format, read and written. */
#pragma once

#include "formats/dialect.h"
#include "formats/scheme.h"

int compressed_tensors_read(struct dialect *dialect, struct error *err);

/* Adds a quantization_config that gives every Linear `scheme`, and returns its empty `ignore`. */
json_object *compressed_tensors_describe(json_object *config, enum scheme scheme);
