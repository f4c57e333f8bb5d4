#include "src/stream/shares.h"

#include <stdlib.h>

static int largest_first(const void *left, const void *right)
{
    const struct planned_file *a = *(const struct planned_file *const *)left,
                              *b = *(const struct planned_file *const *)right;

    if (a->size != b->size)
        return a->size > b->size ? -1 : 1;
    return a < b ? -1 : 1;
}

/* Neighbouring shards often read the same one of the source, which only one part should download.
 */
static void deal_in_runs(unsigned *owners, const struct plan *plan, unsigned parts)
{
    double total = 0, before = 0;

    for (size_t i = 0; i < plan->shard_count; i++)
        total += (double)plan->files.items[i].size;
    for (size_t i = 0; i < plan->shard_count; i++) {
        double size = (double)plan->files.items[i].size;
        owners[i] = 1 + (unsigned)((before + size / 2) / total * parts);
        before += size;
    }
}

/* Each shard, from the largest down, goes to the part that has the least so far. */
unsigned *shares_deal(const struct plan *plan, unsigned parts, struct arena *arena)
{
    size_t count = plan->shard_count, busy = MIN(parts, count);
    const struct planned_file **order =
        arena_allocate(arena, count, sizeof(const struct planned_file *));
    uint64_t *loads = arena_allocate(arena, busy, sizeof *loads);
    unsigned *owners = arena_allocate(arena, count, sizeof *owners);

    if (checkpoint_remote_shard(plan->source)) {
        deal_in_runs(owners, plan, busy);
        return owners;
    }
    for (size_t i = 0; i < count; i++)
        order[i] = &plan->files.items[i];
    qsort(order, count, sizeof(const struct planned_file *), largest_first);
    for (size_t i = 0; i < count; i++) {
        size_t least = 0;
        for (size_t part = 1; part < busy; part++)
            if (loads[part] < loads[least])
                least = part;
        loads[least] += order[i]->size;
        owners[order[i] - plan->files.items] = least + 1;
    }
    return owners;
}
