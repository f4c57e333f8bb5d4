/* config.json. A `config` may be NULL, for a checkpoint that has none. */
#pragma once

#include "formats/dtype.h"
#include "formats/json.h"

#define CONFIG_NAME "config.json"

/* The model_type of DeepSeek V2 and V3 in msModelSlim's legacy layout. */
#define LEGACY_DEEPSEEK "deepseekv2"

/* As transformers spells it; NULL if the config has none. */
const char *config_model_type(json_object *config);
bool config_is_family(json_object *config, const char *const *globs);

/* By the first of its `architectures`. */
bool config_is_class(json_object *config, const char *const *globs);

/* Where a multimodal model has the sizes of its text model; otherwise the config itself. */
json_object *config_of_text_model(json_object *config);

/* The dtype that the model says it runs in; DTYPE_NONE if it does not say. */
enum dtype config_dtype(json_object *config);

bool config_ties_embeddings(json_object *config);

/* The routed experts of a layer, in any family; 0 for a dense model. */
uint64_t config_experts(json_object *config);

/* "bfloat16" */
const char *torch_dtype_name(enum dtype dtype);

/* The object that says how the weights are quantized, or NULL. */
json_object *config_quantization(json_object *config);

/* A copy that describes unquantized weights in `dtype`. The caller releases it. */
json_object *config_for_floats(json_object *config, enum dtype dtype);
