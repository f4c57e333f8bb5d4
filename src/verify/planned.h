/* Applies the loaders' rules to a folder that is only planned. */
#pragma once

#include "src/plan/plan.h"

/* Refuses a plan whose folder would not load, and warns of what is unconfirmed. */
int check_plan(const struct plan *plan, const char *folder, struct reporter *reporter,
               struct error *err);
