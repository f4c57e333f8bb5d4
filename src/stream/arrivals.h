/* For a source on the hub: has each shard arrive before the first work item that reads it, and go
 * after the last. An item that is too far ahead of the others waits. */
#pragma once

#include <pthread.h>

#include "formats/hub/staging.h"
#include "src/plan/plan.h"

struct stay {
    struct remote_file *file;
    uint64_t first_item, last_item;
};

/* Starts zeroed. With a local source it has no stays, and does nothing. */
struct arrivals {
    ARRAY(struct stay) stays; /* by first item */
    uint64_t item_count;

    pthread_mutex_t lock;
    pthread_cond_t moved;
    bool *is_done; /* for each item */
    uint64_t first_undone, next_change;
    uint64_t horizon; /* the first item that reads a shard that is not yet expected */
};

/* Adds the next file's items. Its windows after those belong to the last. */
void arrivals_add(struct arrivals *arrivals, const struct planned_file *file, uint64_t items);

/* The most that is on disk at once, and all that is downloaded. */
uint64_t arrivals_peak_bytes(const struct arrivals *arrivals);
uint64_t arrivals_total_bytes(const struct arrivals *arrivals);

void arrivals_start(struct arrivals *arrivals);

void arrivals_begin_item(struct arrivals *arrivals, uint64_t item);
void arrivals_end_item(struct arrivals *arrivals, uint64_t item);

/* After a failure: no item waits any longer, and what has arrived stays. */
void arrivals_stop(struct arrivals *arrivals);

void arrivals_free(struct arrivals *arrivals);
