#include "base/parallel.h"

#include <omp.h>
#include <stdatomic.h>

#include "base/memory.h"

struct loop {
    size_t count, step;
    parallel_task *task;
    lane_task *task_with_lane; /* in its place */
    void *context;
    atomic_size_t next;
};

static void take_items(struct loop *loop, unsigned lane)
{
    for (;;) {
        size_t first = atomic_fetch_add_explicit(&loop->next, loop->step, memory_order_relaxed);
        if (first >= loop->count)
            return;
        for (size_t item = first; item < MIN(first + loop->step, loop->count); item++)
            if (loop->task)
                loop->task(loop->context, item);
            else
                loop->task_with_lane(loop->context, item, lane);
    }
}

/* An outermost loop starts all threads. Those that find no item wait at its end, where OpenMP gives
 * them the tasks of inner loops. */
static void run(struct loop *loop, unsigned threads, unsigned lanes)
{
    lanes = MIN(lanes, divide_up(loop->count, loop->step));
    if (lanes <= 1) {
        take_items(loop, 0);
    } else if (omp_get_level()) {
#pragma omp taskloop grainsize(1)
        for (unsigned lane = 0; lane < lanes; lane++)
            take_items(loop, lane);
    } else {
#pragma omp parallel num_threads(threads)
        if (parallel_thread() < lanes)
            take_items(loop, parallel_thread());
    }
}

void parallel_for(unsigned threads, size_t count, parallel_task *task, void *context)
{
    run(&(struct loop){ count, 1, task, .context = context }, threads, threads);
}

void parallel_for_rows(unsigned threads, size_t count, parallel_task *task, void *context)
{
    run(&(struct loop){ count, rows_per_step(threads, count), task, .context = context }, threads,
        threads);
}

void parallel_for_lanes(unsigned threads, unsigned lanes, size_t count, lane_task *task,
                        void *context)
{
    run(&(struct loop){ count, 1, .task_with_lane = task, .context = context }, threads, lanes);
}

unsigned parallel_thread(void)
{
    return (unsigned)omp_get_thread_num();
}
