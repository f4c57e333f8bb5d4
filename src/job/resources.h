/* What a job may use of the machine. */
#pragma once

#include "base/report.h"
#include "quant/kernels.h"

struct resources {
    unsigned threads;
    uint64_t max_memory;
    struct kernels kernels;
    struct reporter *reporter;
};

/* What a phase of a job takes beyond the memory that the process already holds. */
struct memory_need {
    uint64_t fixed, per_worker;
};

/* Adds optional memory to a need, if it would not cost a worker. */
bool add_if_it_fits(const struct resources *resources, struct memory_need *need, uint64_t bytes);

/* How many workers fit under the cap, or 0 with a refusal that names the least cap that would do.
 * `peak` gets the most memory that the process would then hold, or that least cap. */
unsigned workers_within(const struct resources *resources, struct memory_need need, uint64_t *peak,
                        struct error *err);

/* For a job that runs a model. */
int check_stack(struct error *err);

/* Fails, with both figures, if `needed` bytes are more than are free at `path`. */
int check_space(const char *path, uint64_t needed, uint64_t free_bytes, struct error *err);
