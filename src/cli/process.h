/* Limits, signals, and the ways to die that no error can be returned from. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

void prepare_process(bool speaks_json);

/* From now on, the process exits with a refusal sooner than pass the cap. `has_budget`: the job
 * works out its need before long work, and refuses a lower cap by itself. */
void keep_under_cap(uint64_t cap, bool has_budget);
