/* The vendors' recipes for a family, which the defaults follow. */
#pragma once

#include "src/model/families.h"
#include "src/policy/policy.h"

/* msModelSlim's for the Ascend formats, and otherwise llm-compressor's. It may be empty. */
struct vendor_recipe recipe_for(json_object *config, enum format format);

/* Leaves float what the recipe does, and sets `follows_recipe` if there is any such linear. */
void follow_recipe(struct policy *policy, struct reporter *reporter);
