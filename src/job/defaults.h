/* What `quantize` does where the user gives no --scheme. */
#pragma once

#include "formats/checkpoint.h"
#include "src/policy/options.h"

/* Whether the model can be run: on the user's samples, or else on the built-in text. */
bool can_calibrate(const struct checkpoint *source, bool has_samples);

/* The scheme that runs on the options' target, which is resolved. */
const struct scheme *default_scheme(const struct plan_options *options,
                                    const struct checkpoint *source, bool may_be_static);

/* For a plan that is made only to be looked at. */
extern struct reporter silent_reporter;
