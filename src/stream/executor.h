/* Writes a plan's files. A work item is one window of one file, whatever the number of threads,
 * and workers take items in order from one counter: nothing waits at the end of a tensor or file.
 */
#pragma once

#include "quant/kernels.h"
#include "src/stream/arrivals.h"
#include "src/stream/publish.h"

struct execution {
    const struct plan *plan;
    struct delivery *deliveries;
    const struct kernels *kernels;
    unsigned workers;
    struct reporter *reporter;
};

/* The most memory that writing takes beyond the plan: in all, and for each worker. */
uint64_t executor_fixed_bytes(const struct plan *plan);
uint64_t executor_worker_bytes(const struct plan *plan);

/* Writes and delivers each file that is due. */
int executor_run(const struct execution *execution, struct error *err);

/* The shards on the hub that the due files need. */
struct arrivals executor_arrivals(const struct plan *plan, const struct delivery *deliveries);
