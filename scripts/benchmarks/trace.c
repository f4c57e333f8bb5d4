/* Takes the place of base/parallel.c in `requant-trace`. It cuts a calibration into the tasks of
 * any number of threads, runs them on one, and writes a line for each event to $TRACE_FILE:
 *
 *     KIND SECONDS NUMBER
 *
 * SECONDS have passed since the last line. The kinds are: a Loop begins, of which NUMBER items may
 * run at once; an Item of it begins; it Ends; some Plain work ends; some work ends that held the
 * lock of a File or of the Address space; and the Total of the bytes that products and reads moved.
 * The linker's --wrap brings the other functions here. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "base/parallel.h"
#include "src/calibrate/calibrate.h"

static FILE *trace;
static double last_time;
static uint64_t moved_bytes;

static void record(char kind, uint64_t number)
{
    if (!trace)
        return;
    double now = host_seconds();

    fprintf(trace, "%c %.7f %llu\n", kind, now - last_time, (unsigned long long)number);
    last_time = host_seconds();
}

static void run(size_t count, size_t step, unsigned lanes, parallel_task *task, lane_task *in_lane,
                void *context)
{
    bool is_shared = lanes > 1 && count > step;

    if (is_shared)
        record('L', lanes);
    for (size_t item = 0; item < count; item++) {
        if (is_shared && item % step == 0)
            record('I', 0);
        if (task)
            task(context, item);
        else
            in_lane(context, item, 0);
    }
    if (is_shared)
        record('E', 0);
}

void parallel_for(unsigned threads, size_t count, parallel_task *task, void *context)
{
    run(count, 1, threads, task, NULL, context);
}

void parallel_for_rows(unsigned threads, size_t count, parallel_task *task, void *context)
{
    run(count, rows_per_step(threads, count), threads, task, NULL, context);
}

void parallel_for_lanes(unsigned threads, unsigned lanes, size_t count, lane_task *task,
                        void *context)
{
    run(count, 1, MIN(threads, lanes), NULL, task, context);
}

unsigned parallel_thread(void)
{
    return 0;
}

#define WRAP(function) __typeof__(function) __real_##function, __wrap_##function

WRAP(calibration_run);
WRAP(free);
WRAP(gemm_multiply);
WRAP(multiply_packed);
WRAP(pread64);
WRAP(pwrite64);

int __wrap_calibration_run(const struct calibration_setup *setup, struct error *err)
{
    trace = must(fopen(must(getenv("TRACE_FILE")), "w"));
    last_time = host_seconds();
    if (__real_calibration_run(setup, err))
        return -1;
    record('T', moved_bytes);
    _exit(fclose(trace) ? EXIT_FAILURE : EXIT_SUCCESS);
}

/* A large block is a mapping of its own. */
void __wrap_free(void *block)
{
    bool is_mapped = malloc_usable_size(block) >= MIB;

    if (is_mapped)
        record('P', 0);
    __real_free(block);
    if (is_mapped)
        record('A', 0);
}

ssize_t __wrap_pwrite64(int fd, const void *bytes, size_t size, off64_t offset)
{
    record('P', 0);
    ssize_t written = __real_pwrite64(fd, bytes, size, offset);

    record('F', 0);
    return written;
}

ssize_t __wrap_pread64(int fd, void *bytes, size_t size, off64_t offset)
{
    moved_bytes += size;
    return __real_pread64(fd, bytes, size, offset);
}

/* As if no cache kept an operand from one product to the next. */
static void count_product(struct matrix out, size_t depth)
{
    moved_bytes += ((out.rows + out.cols) * depth + out.rows * out.cols) * sizeof(float);
}

void __wrap_gemm_multiply(struct gemm gemm, struct matrix out, enum gemm_update update,
                          struct operand left, struct operand right)
{
    count_product(out, left.is_transposed ? left.matrix.rows : left.matrix.cols);
    __real_gemm_multiply(gemm, out, update, left, right);
}

void __wrap_multiply_packed(struct gemm gemm, struct matrix out, enum gemm_update update,
                            struct packed left, struct packed right)
{
    count_product(out, right.depth);
    __real_multiply_packed(gemm, out, update, left, right);
}
