/* Applies the loaders' rules to a folder that is only planned. */
#pragma once

#include "src/plan/plan.h"

/* Adds what `verify` would find, and gives the features of the folder. With no `folder`, its path
 * is not checked. */
int review_plan(const struct plan *plan, const char *folder, struct findings *findings,
                unsigned *features, struct error *err);
