#include "src/job/resources.h"

#include <inttypes.h>

#include "base/host.h"
#include "base/seekable.h"
#include "base/text.h"

/* Code and library pages that have not been touched yet. */
#define UNTOUCHED_BYTES (2 * MIB)

/* What the process holds varies a little between runs; the least that we name must do next time. */
#define JITTER_BYTES MIB

/* Beside BLAS's, a thread reserves its stack and a heap. */
#define THREAD_RESERVATION (BLAS_RESERVATION + 80 * MIB)

int need_for_model(struct memory_need *need, struct run_cost cost, struct error *err)
{
    uint64_t shared = cost.fixed_bytes + cost.state_bytes,
             each = cost.worker_bytes + THREAD_RESERVATION;

    *need = (struct memory_need){ cost.fixed_bytes, cost.worker_bytes, MAX_BLAS_CALLERS };
    while (need->most_workers && !host_can_reserve(shared + need->most_workers * each))
        need->most_workers--;
    if (!need->most_workers)
        return fail(err,
                    "running the model needs %s more of address space; raise the limit (ulimit -v)",
                    size_text(shared + each).text);
    return 0;
}

bool add_if_it_fits(const struct resources *resources, struct memory_need *need, uint64_t bytes)
{
    uint64_t workers = MIN(resources->threads, need->most_workers);
    bool fits = host_peak_memory() + UNTOUCHED_BYTES + JITTER_BYTES + need->fixed +
                    workers * (need->per_worker + seekable_thread_bytes()) + bytes <=
                resources->max_memory;

    need->fixed += fits ? bytes : 0;
    return fits;
}

unsigned workers_within(const struct resources *resources, struct memory_need need, uint64_t *peak,
                        struct error *err)
{
    uint64_t fixed = host_peak_memory() + UNTOUCHED_BYTES + need.fixed;

    need.per_worker += seekable_thread_bytes();
    if (fixed + need.per_worker > resources->max_memory) {
        *peak = fixed + need.per_worker;
        error_add(err, BLAME_INPUT,
                  "the memory cap of %s is too low for this job; the least that would do is "
                  "--max-memory %" PRIu64 "M",
                  size_text(resources->max_memory).text,
                  divide_up(fixed + need.per_worker + JITTER_BYTES, MIB));
        return 0;
    }
    unsigned wanted = MIN(resources->threads, need.most_workers);
    unsigned workers = MIN(wanted, (resources->max_memory - fixed) / need.per_worker);
    if (workers < wanted)
        report_note(resources->reporter, "using %u of %u threads, to stay under %s of memory",
                    workers, resources->threads, size_text(resources->max_memory).text);
    *peak = fixed + workers * need.per_worker;
    return workers;
}

int check_space(const char *path, uint64_t needed, uint64_t free_bytes, struct error *err)
{
    if (needed <= free_bytes)
        return 0;
    return fail(err,
                "%s: not enough space: needs %s (%" PRIu64 " bytes), and %s (%" PRIu64
                " bytes) are free; free some space, or choose another disk",
                path, size_text(needed).text, needed, size_text(free_bytes).text, free_bytes);
}
