/* What 4-bit schemes leave to be chosen: which linears get them, and the size of W4A16's groups. */
#pragma once

#include "src/policy/policy.h"

/* Sets is_for_experts and beside_experts, in options whose target is resolved. */
void four_bit_choose_layers(struct plan_options *options, const struct checkpoint *source,
                            bool may_be_static);

/* Whether the source has INT4 codes that the options' scheme can hold as they are. */
bool four_bit_keeps_codes(const struct plan_options *options, const struct checkpoint *source);

/* Gives all W4A16 intents one size of group, and refuses linears that 4 bits do not fit. */
int four_bit_settle(struct policy *policy, struct reporter *reporter, struct error *err);
