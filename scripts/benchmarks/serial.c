/* Preloaded into requant to split its CPU time into serial and parallel. At exit it writes JSON to
 * the file SERIAL_LOG. Needs OMP_WAIT_POLICY=passive, so that waiting costs no CPU time. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

enum { MAX_THREADS = 64, MANY_ITEMS = 64 };

typedef unsigned long long index_t;

struct region {
    void (*body)(void *);
    void *data;
    atomic_int threads;
    double seconds[MAX_THREADS];
    _Atomic index_t items; /* of its longest dynamic loop; libgomp never sees a static one */
};

/* In seconds. Only the main thread starts outermost regions, and only it changes these. */
static double single, few, many, started, wall_inside;
static _Thread_local double own_inside;
static _Thread_local struct region *current;

static double read_clock(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void timed_body(void *context)
{
    struct region *region = current = context;
    double start = read_clock(CLOCK_THREAD_CPUTIME_ID);

    region->body(region->data);
    double seconds = read_clock(CLOCK_THREAD_CPUTIME_ID) - start;
    region->seconds[region->threads++ % MAX_THREADS] += seconds;
    own_inside += seconds;
    current = NULL;
}

/* A static loop is taken to have one item if one thread did nearly all of it. */
static void count_region(const struct region *region, double wall_start)
{
    double sum = 0, most = 0;

    for (const double *at = region->seconds; at < region->seconds + MAX_THREADS; at++) {
        sum += *at;
        most = *at > most ? *at : most;
    }
    if (region->items ? region->items == 1 || region->threads == 1 : most > 0.95 * sum)
        single += sum;
    else
        *(region->items && region->items < MANY_ITEMS ? &few : &many) += sum;
    wall_inside += read_clock(CLOCK_MONOTONIC) - wall_start;
}

void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags)
{
    struct region region = { .body = body, .data = data };
    double start = read_clock(CLOCK_MONOTONIC);

    if (current) {
        REAL(GOMP_parallel)(body, data, threads, flags);
        return;
    }
    REAL(GOMP_parallel)(timed_body, &region, threads, flags);
    count_region(&region, start);
}

void GOMP_parallel_loop_nonmonotonic_dynamic(void (*body)(void *), void *data, unsigned threads,
                                             long first, long end, long step, long chunk,
                                             unsigned flags)
{
    __auto_type real = REAL(GOMP_parallel_loop_nonmonotonic_dynamic);
    struct region region = { body, data, .items = (end - first - 1) / (step * chunk) + 1 };
    double start = read_clock(CLOCK_MONOTONIC);

    if (current) {
        real(body, data, threads, first, end, step, chunk, flags);
        return;
    }
    real(timed_body, &region, threads, first, end, step, chunk, flags);
    count_region(&region, start);
}

bool GOMP_loop_ull_nonmonotonic_dynamic_start(bool is_up, index_t first, index_t end, index_t step,
                                              index_t chunk, index_t *own_first, index_t *own_end)
{
    __auto_type real = REAL(GOMP_loop_ull_nonmonotonic_dynamic_start);
    index_t items = is_up && end > first ? (end - first - 1) / (step * chunk) + 1 : 0;

    if (current && items > current->items)
        current->items = items;
    return real(is_up, first, end, step, chunk, own_first, own_end);
}

__attribute__((constructor)) static void begin(void)
{
    started = read_clock(CLOCK_MONOTONIC);
}

__attribute__((destructor)) static void report(void)
{
    const char *path = getenv("SERIAL_LOG");
    FILE *log = path ? fopen(path, "w") : NULL;

    if (!log)
        return;
    fprintf(log, "{\"outside\": %f, \"single\": %f, \"few\": %f, \"many\": %f, \"wall\": %f}\n",
            read_clock(CLOCK_THREAD_CPUTIME_ID) - own_inside, single, few, many,
            read_clock(CLOCK_MONOTONIC) - started - wall_inside);
    fclose(log);
}
