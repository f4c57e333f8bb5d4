/* config.json. A `config` may be NULL, for a checkpoint that has none. */
#pragma once

#include "formats/dtype.h"
#include "formats/json_cursor.h"

#define CONFIG_NAME "config.json"

/* The dtype that the model says it runs in; DTYPE_NONE if it does not say. */
enum dtype config_dtype(json_object *config);

bool config_ties_embeddings(json_object *config);

/* "bfloat16" */
const char *torch_dtype_name(enum dtype dtype);

/* The object that says how the weights are quantized, or NULL. */
json_object *config_quantization(json_object *config);

/* A copy that describes unquantized weights in `dtype`. The caller releases it. */
json_object *config_for_floats(json_object *config, enum dtype dtype);
