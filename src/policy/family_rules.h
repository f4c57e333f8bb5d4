/* What stays float in one family, though its role would let it be quantized. */
#pragma once

#include "src/policy/policy.h"

/* Experts that are served as slabs load only as dynamic W8A8, and only in vLLM. */
void keep_slabs_loadable(struct policy *policy, struct reporter *reporter);
