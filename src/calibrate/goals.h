/* What the policy makes of an input's measured errors. `outcomes` has one for each goal. */
#pragma once

#include "src/calibrate/statistics.h"
#include "src/policy/policy.h"

struct decision decide_at(const struct policy *policy, const struct module *consumer,
                          const struct outcome *outcomes);

/* The goal of the consumer that is hardest to please; GOAL_NONE if none has integer weights. */
enum goal goal_at(const struct policy *policy, const struct linear_input *input,
                  const struct outcome *outcomes);
