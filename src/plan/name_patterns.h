/* Names a set of layers to a loader, as compressed-tensors' `ignore` and `targets` do. */
#pragma once

#include "src/plan/plan.h"

/* Appends entries that match the Linears of one scheme and no others; `lm_head` is left out. */
void add_name_patterns(json_object *entries, const struct plan *plan, const struct scheme *scheme);
