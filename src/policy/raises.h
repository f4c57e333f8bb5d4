/* Raises fused groups above --scheme, where a byte lowers the KL most. */
#pragma once

#include "src/policy/policy.h"

/* In all of these, `floor` is a policy with no raises, and `sensitivities` has a struct sensitivity
 * under the name of each group. The names of the raises live in `arena`. */

/* The raises of least KL that add about `*spare` bytes at most; those are taken from it. Before
 * anything is measured, `sensitivities` is NULL, and all groups count alike. */
raise_list raises_within(const struct policy *floor, const struct table *sensitivities,
                         uint64_t *spare, struct arena *arena);

/* With no size given: to float, for the rare group whose inputs' rounding is much of all the KL. */
raise_list raises_by_default(const struct policy *floor, const struct table *sensitivities,
                             struct arena *arena);

/* Whether the server would take a better scheme for the linear alone. */
bool may_raise(const struct policy *floor, size_t index);

/* Changes the intents by the options' raises. */
void raises_apply(struct policy *policy);

/* Its weights and their scales, roughly. */
uint64_t linear_bytes(const struct linear *linear, const struct scheme *scheme);
