/* What MindIE reads of config.json. Its ATB loader takes a layer's scheme from there, not from the
 * description: one for attention and one for the rest, with any layer free to be float instead. */
#pragma once

#include "formats/config.h"
#include "formats/format.h"
#include "quant/scheme.h"

/* The key that gives attention its own scheme in this family, or NULL if there is none. */
const char *mindie_attention_key(json_object *config);

/* Whether the family's attention is taken to be static beside dynamic MLPs, if that key is absent.
 */
bool mindie_assumes_static_attention(json_object *config);

/* Whether it has no model for the config's model_type. */
bool mindie_lacks_family(json_object *config);

/* Whether it reads only a tensor for each expert, and none that stacks them. */
bool mindie_needs_split_experts(json_object *config);

/* Whether it joins q_a_proj and kv_a_proj_with_mqa by the scheme of all attention, and so crashes
 * where one layer has them in float. */
bool mindie_joins_latent_projections(json_object *config);

/* A key of rope_scaling on which the ATB loader's common parser fails, or NULL. */
const char *mindie_unknown_rope_key(json_object *config);

/* Adds transformers 4's spellings of keys that transformers 5 has renamed. */
void mindie_adapt_config(json_object *config, enum dtype dtype);

/* Adds the keys that a family's loader demands, and that transformers 5 leaves out. */
void mindie_complete_config(json_object *config);

/* A key that those two would add; or "". */
struct short_text mindie_missing_key(json_object *config);

/* Whether it loads the model without this tensor, and so gives wrong results. */
bool mindie_drops_bias(json_object *config, const char *tensor);

/* The name under which it reads a tensor: transformers 5 moves ERNIE's router bias. */
const char *mindie_name_for(const char *tensor, struct arena *arena);

/* Whether it would fail for want of "transformers_version". Any value will do, null too. */
bool mindie_lacks_version(json_object *config);
