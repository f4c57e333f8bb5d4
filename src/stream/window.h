/* Computes the bytes of one window of an output file from the plan's recipes. */
#pragma once

#include "formats/manifest.h"
#include "src/plan/plan.h"
#include "src/source/reader.h"

struct window {
    const struct planned_file *file;
    uint64_t begin, end;
};

struct window window_of(const struct planned_file *file, uint64_t index);

/* What quantizing a row leaves for the by-products. */
struct row_slot {
    float scale;
    int32_t code_sum;
};

/* One thread's buffers. */
struct window_maker {
    const struct plan *plan;
    struct reader reader;
    uint8_t *bytes; /* WINDOW_BYTES, aligned for direct I/O */
    float *values;
    uint8_t *codes;
    float *column_factors, *row_divisors; /* of the piece being folded */

    /* Told of each NaN or infinity that is carried over, at least once for each tensor. */
    void (*on_non_finite)(void *context, const struct tensor *tensor);
    void *context;
};

/* The most memory that a maker holds. */
uint64_t window_maker_bytes(const struct plan *plan);

struct window_maker window_maker_make(const struct plan *plan, const struct kernels *kernels);
void window_maker_release(struct window_maker *maker);

/* Fills maker->bytes. `slots` are the file's; a window with by-products needs every window
 * before it to be done. */
int window_fill(struct window_maker *maker, struct window window, struct row_slot *slots,
                struct error *err);

/* Passes POSIX_FADV_WILLNEED or _DONTNEED to the parts of the source that the window reads. */
void window_advise(struct window window, int advice);
