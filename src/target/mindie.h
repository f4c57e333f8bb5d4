/* What MindIE reads of config.json. Its ATB loader takes a layer's scheme from there, not from the
 * description: one for attention and one for the rest, with any layer free to be float instead. */
#pragma once

#include "formats/config.h"
#include "formats/scheme.h"

/* The key that gives attention its own scheme in this family, or NULL if there is none. */
const char *mindie_attention_key(json_object *config);

/* Whether the family's attention is taken to be static beside dynamic MLPs, if that key is absent.
 */
bool mindie_assumes_static_attention(json_object *config);

/* Some families build their attention as static whatever the config says, and fail on other parts.
 */
bool mindie_refuses_attention(json_object *config, enum scheme scheme);

/* A key of rope_scaling on which the ATB loader's common parser fails, or NULL. */
const char *mindie_unknown_rope_key(json_object *config);

/* Adds transformers 4's spellings of keys that transformers 5 has renamed. */
void mindie_adapt_config(json_object *config, enum dtype dtype);
