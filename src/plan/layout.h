/* Gives each piece of a plan its file and its offset. */
#pragma once

#include "src/plan/plan.h"

/* Deals plan->tensors out to shards, and empties it. */
int layout_add_shards(struct plan *plan, struct reporter *reporter, struct error *err);

void layout_add_index(struct plan *plan);
void layout_add_copy(struct plan *plan, const struct side_file *side);

/* `text` lives in the plan's arena. */
void layout_add_text(struct plan *plan, const char *name, const char *text);
