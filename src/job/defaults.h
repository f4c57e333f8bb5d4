/* The options that the user has left open. A command that an earlier release began or finished
 * keeps that release's defaults, so that it is still the same run. */
#pragma once

#include "src/job/write_model.h"

/* Completes a copy of the request's options, whose target is resolved. The method may stay unset.
 */
void choose_defaults(struct plan_options *options, const struct write_request *request,
                     const struct checkpoint *source, struct reporter *reporter);
