#include "src/model/team.h"

#include <omp.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "quant/matrix.h"

uint64_t team_worker_bytes(size_t scratch_values)
{
    return READER_BYTES + 6 * MIB + scratch_values * sizeof(float);
}

struct team team_make(unsigned size, size_t scratch_values, const struct kernels *kernels)
{
    struct team team = { size, allocate(size, sizeof *team.workers) };

    blas_use_one_thread();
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

int team_run(const struct team *team, size_t count, team_task *task, void *context,
             struct error *err)
{
    atomic_bool has_failed = false;

#pragma omp parallel for schedule(dynamic) num_threads(team->size) if (count > 1)
    for (size_t item = 0; item < count; item++) {
        struct worker *worker = &team->workers[omp_get_thread_num()];
        if (!atomic_load(&has_failed) && task(context, worker, item) &&
            !atomic_exchange(&has_failed, true))
            *err = worker->err;
    }
    return has_failed ? -1 : 0;
}
