#include "src/job/resources.h"

#include <inttypes.h>
#include <sys/resource.h>

#include "base/host.h"
#include "base/input.h"
#include "base/memory_cap.h"
#include "base/text.h"

/* Code and library pages that have not been touched yet. */
#define UNTOUCHED_BYTES (2 * MIB)

/* What the process holds varies a little between runs; the least that we name must do next time. */
#define JITTER_BYTES MIB

/* Of address space: a further thread's stack and heap. */
#define THREAD_RESERVATION (80 * MIB)

static uint64_t reservation_for(struct memory_need need, unsigned workers)
{
    return need.fixed + workers * need.per_worker + (workers - 1) * THREAD_RESERVATION;
}

bool add_if_it_fits(const struct resources *resources, struct memory_need *need, uint64_t bytes)
{
    unsigned workers = resources->threads;
    bool fits = host_peak_memory() + UNTOUCHED_BYTES + JITTER_BYTES + need->fixed +
                        workers * (need->per_worker + seekable_thread_bytes()) + bytes <=
                    resources->max_memory &&
                !host_limit_against(reservation_for(*need, workers) + bytes);

    need->fixed += fits ? bytes : 0;
    return fits;
}

static unsigned workers_with_addresses(const struct resources *resources, struct memory_need need,
                                       unsigned wanted, struct error *err)
{
    const char *limit = host_limit_against(reservation_for(need, wanted));
    unsigned workers = wanted;

    while (limit && workers && host_limit_against(reservation_for(need, workers)))
        workers--;
    if (!workers)
        error_add(err, BLAME_SYSTEM,
                  "this job needs %s of free address space; raise the limit (%s)",
                  size_text(reservation_for(need, 1)).text, limit);
    else if (workers < wanted)
        report_note(resources->reporter, "using %u of %u threads, to stay under %s", workers,
                    resources->threads, limit);
    return workers;
}

unsigned workers_within(const struct resources *resources, struct memory_need need, uint64_t *peak,
                        struct error *err)
{
    uint64_t fixed = host_peak_memory() + UNTOUCHED_BYTES + need.fixed;

    need.per_worker += seekable_thread_bytes();
    if (fixed + need.per_worker > resources->max_memory) {
        *peak = MAX(fixed + need.per_worker, memory_cap_needed());
        error_add(err, BLAME_INPUT,
                  "the memory cap of %s is too low for this job; the least that would do is "
                  "--max-memory %" PRIu64 "M",
                  size_text(resources->max_memory).text, divide_up(*peak + JITTER_BYTES, MIB));
        return 0;
    }
    unsigned wanted = resources->threads;
    unsigned workers = MIN(wanted, (resources->max_memory - fixed) / need.per_worker);
    if (workers < wanted)
        report_note(resources->reporter, "using %u of %u threads, to stay under %s of memory",
                    workers, resources->threads, size_text(resources->max_memory).text);
    workers = workers_with_addresses(resources, need, workers, err);
    *peak = MAX(fixed + workers * need.per_worker, memory_cap_needed());
    return workers;
}

int check_stack(struct error *err)
{
    enum { LEAST_STACK = MIB }; /* a matrix product keeps half of this there */
    struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

    getrlimit(RLIMIT_STACK, &limit);
    if (limit.rlim_cur >= LEAST_STACK)
        return 0;
    return fail(err, "running a model needs a stack of %s; raise the limit (ulimit -s)",
                size_text(LEAST_STACK).text);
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
