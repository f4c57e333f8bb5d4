#include "src/job/resources.h"

#include <inttypes.h>

#include "base/host.h"
#include "base/text.h"

/* Code and library pages that have not been touched yet. */
#define UNTOUCHED_BYTES (2 * MIB)

/* What the process holds varies a little between runs; the least that we name must do next time. */
#define JITTER_BYTES MIB

unsigned workers_within(const struct resources *resources, struct memory_need need, uint64_t *peak,
                        struct error *err)
{
    uint64_t fixed = host_peak_memory() + UNTOUCHED_BYTES + need.fixed;

    if (fixed + need.per_worker > resources->max_memory) {
        error_add(err, BLAME_INPUT,
                  "the memory cap of %s is too low for this job; the least that would do is "
                  "--max-memory %" PRIu64 "M",
                  size_text(resources->max_memory).text,
                  divide_up(fixed + need.per_worker + JITTER_BYTES, MIB));
        return 0;
    }
    unsigned workers = MIN(resources->threads, (resources->max_memory - fixed) / need.per_worker);
    if (workers < resources->threads)
        report_note(resources->reporter, "using %u of %u threads, to stay under %s of memory",
                    workers, resources->threads, size_text(resources->max_memory).text);
    *peak = fixed + workers * need.per_worker;
    return workers;
}
