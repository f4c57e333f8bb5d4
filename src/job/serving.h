/* How to serve what a plan writes. */
#pragma once

#include "src/job/write_result.h"

/* Fills in result->serving. A server that is known not to load the folder gets a warning in place
 * of its command. `features` are the folder's. */
void describe_serving(struct write_result *result, const struct plan *plan, const char *folder,
                      unsigned features, struct reporter *reporter);
