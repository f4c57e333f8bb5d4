/* The parts of a model that no rule covers. None of them may pass for quantized. */
#pragma once

#include "src/model/linears.h"
#include "src/policy/decision.h"

/* In a family that we do not know, a server may fuse an unrecognised matrix with those beside it,
 * and then needs one scheme for all. Keeps those float too, and warns of it. */
void keep_neighbours_float(const struct checkpoint *source, const struct linear_set *set,
                           struct decision *decisions, struct reporter *reporter);

/* Warns of what stays float for want of a rule, or is quantized though it may be a tower. Refuses
 * if more stays so than is understood, unless the user has skipped it by name. */
int report_unrecognised(const struct checkpoint *source, const struct linear_set *set,
                        const struct decision *decisions, struct reporter *reporter,
                        struct error *err);
