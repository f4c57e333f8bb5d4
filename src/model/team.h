/* Threads that share out numbered items. An item's result never depends on who computes it. */
#pragma once

#include "src/source/reader.h"

struct worker {
    struct reader reader;
    float *scratch;
    struct error err;
};

struct team {
    unsigned size;
    struct worker *workers;
};

/* Records any failure in worker->err. */
typedef int team_task(void *context, struct worker *worker, size_t item);

/* The most memory that a worker holds, BLAS's packing buffers included. */
uint64_t team_worker_bytes(size_t scratch_values);

struct team team_make(unsigned size, size_t scratch_values, const struct kernels *kernels);
void team_free(struct team *team);

/* Runs `task` for each item below `count`; after a failure, the remaining ones are skipped. */
int team_run(const struct team *team, size_t count, team_task *task, void *context,
             struct error *err);
