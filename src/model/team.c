#include "src/model/team.h"

#include <stdatomic.h>
#include <stdlib.h>

/* The stack of a matrix product, and the allocator's spare room. */
#define OTHER_BYTES (2 * MIB)

enum { HUGE_PAGE_VALUES = 2 * MIB / sizeof(float) };

struct shared_task {
    const struct team *team;
    team_task *task;
    void *context;
    struct error *err;
    atomic_bool has_failed;
};

uint64_t team_worker_bytes(size_t scratch_values)
{
    return READER_BYTES + OTHER_BYTES + scratch_values * sizeof(float);
}

struct team team_make(unsigned size, size_t scratch_values, const struct kernels *kernels)
{
    struct team team = { size, allocate(size, sizeof *team.workers) };

    for (unsigned i = 0; i < size; i++) {
        team.workers[i].reader = reader_make(kernels);
        team.workers[i].scratch = allocate_floats(scratch_values);
    }
    return team;
}

void team_free(struct team *team)
{
    for (unsigned i = 0; i < team->size; i++) {
        reader_release(&team->workers[i].reader);
        free(team->workers[i].scratch);
    }
    free(team->workers);
}

static void run_item(void *context, size_t item)
{
    struct shared_task *shared = context;
    struct worker *worker = team_worker(shared->team);

    if (!atomic_load_explicit(&shared->has_failed, memory_order_relaxed) &&
        shared->task(shared->context, worker, item) && !atomic_exchange(&shared->has_failed, true))
        *shared->err = worker->err;
}

int team_run(const struct team *team, size_t count, team_task *task, void *context,
             struct error *err)
{
    struct shared_task shared = { team, task, context, err, false };

    parallel_for(team->size, count, run_item, &shared);
    return shared.has_failed ? -1 : 0;
}

int team_run_rows(const struct team *team, size_t count, team_task *task, void *context,
                  struct error *err)
{
    struct shared_task shared = { team, task, context, err, false };

    parallel_for_rows(team->size, count, run_item, &shared);
    return shared.has_failed ? -1 : 0;
}

static void touch_page(void *context, size_t page)
{
    ((float *)context)[page * HUGE_PAGE_VALUES] = 0;
}

void team_touch(const struct team *team, float *values, size_t count)
{
    parallel_for(team->size, count / HUGE_PAGE_VALUES, touch_page, values);
}
