/* The scales of a quantized KV cache, from what calibration saw enter it. */
#pragma once

#include "src/plan/plan.h"

/* Pushes them if the linear, which has just been pushed, makes the keys of such a cache. */
int add_cache_scales(struct plan *plan, const struct planned_linear *planned, struct error *err);
