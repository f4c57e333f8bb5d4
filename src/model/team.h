/* Threads that share out numbered items. An item's result never depends on who computes it. */
#pragma once

#include "base/parallel.h"
#include "src/source/reader.h"

struct worker {
    struct reader reader;
    float *scratch;
    struct error err;
};

struct team {
    unsigned size;          /* of threads; or inside a loop, how many may help with one item */
    struct worker *workers; /* one for each thread, which is the first to touch its memory */
};

/* The calling thread's. */
static inline struct worker *team_worker(const struct team *team)
{
    return &team->workers[parallel_thread()];
}

/* Records any failure in worker->err. */
typedef int team_task(void *context, struct worker *worker, size_t item);

/* The most memory that a worker holds. */
uint64_t team_worker_bytes(size_t scratch_values);

struct team team_make(unsigned size, size_t scratch_values, const struct kernels *kernels);
void team_free(struct team *team);

/* Runs `task` for each item below `count`; after a failure, the remaining ones are skipped. */
int team_run(const struct team *team, size_t count, team_task *task, void *context,
             struct error *err);
int team_run_rows(const struct team *team, size_t count, team_task *task, void *context,
                  struct error *err);

/* Has all threads fetch the pages of new memory, which is quicker, and spreads them over the host's
 * memory nodes. Its values are undefined afterwards. */
void team_touch(const struct team *team, float *values, size_t count);
