/* The fused groups of a model's projections: the least that a server lets have its own scheme. */
#pragma once

#include "src/model/model.h"

/* As fused_group_of(), but a linear that stands alone is a group too. */
const char *group_name_of(const char *linear, json_object *config, struct arena *arena);

/* Numbers them in the order of the sublayers. An MTP layer's are left out. */
void model_find_groups(struct model *model);
