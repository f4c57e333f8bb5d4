/* Parallel loops, which may be nested: idle threads help with the inner ones. */
#pragma once

#include <stddef.h>

typedef void parallel_task(void *context, size_t item);

/* Calls `task` for each item below `count`, on up to `threads` threads, and waits for all. A thread
 * that waits runs no item of an outer loop, so what it keeps for its own use stays as it is. */
void parallel_for(unsigned threads, size_t count, parallel_task *task, void *context);

/* The same for items that are so short that a thread should take many at once, such as rows. */
void parallel_for_rows(unsigned threads, size_t count, parallel_task *task, void *context);

static inline size_t rows_per_step(unsigned threads, size_t count)
{
    enum { STEPS_PER_THREAD = 4 };

    return 1 + count / threads / STEPS_PER_THREAD;
}

/* Runs at most `lanes` items at once, and tells each which lane it has. The other threads help with
 * the items' own loops. */
typedef void lane_task(void *context, size_t item, unsigned lane);
void parallel_for_lanes(unsigned threads, unsigned lanes, size_t count, lane_task *task,
                        void *context);

/* The calling thread's number, below the outermost loop's `threads`; 0 outside of loops. */
unsigned parallel_thread(void);
