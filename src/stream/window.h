/* Computes a window of an output file from the recipes of the pieces that lie in it. */
#pragma once

#include "formats/manifest.h"
#include "src/plan/plan.h"
#include "src/source/reader.h"

struct window {
    const struct planned_file *file;
    uint64_t begin, end;
};

struct window window_of(const struct planned_file *file, uint64_t index);

/* Passes POSIX_FADV_WILLNEED or _DONTNEED to the parts of the source that the window reads. */
void window_advise(struct window window, int advice);

/* What quantizing a row that has one scale leaves for the by-products. */
struct row_slot {
    float scale;
    int32_t code_sum;
};

/* One thread's buffers. */
struct filler {
    const struct plan *plan;
    struct reader reader;
    uint8_t *bytes;                       /* WINDOW_BYTES, aligned for direct I/O */
    float *values;                        /* of one row, or one chunk */
    uint8_t *codes;                       /* of one row */
    float *scales;                        /* one for each group of that row */
    float *column_factors, *row_divisors; /* of the piece being folded */
    uint8_t *batch;                       /* rows that are about to be transposed */

    /* Told of each NaN or infinity that is carried over, at least once for each tensor. */
    void (*on_non_finite)(void *context, const struct tensor *tensor);
    void *context;
};

/* The most memory that a filler holds. */
uint64_t filler_bytes(const struct plan *plan);

struct filler filler_make(const struct plan *plan, const struct kernels *kernels);
void filler_release(struct filler *filler);

/* Fills filler->bytes. `slots` are the file's; a window with by-products needs every window
 * before it to be done. */
int window_fill(struct filler *filler, struct window window, struct row_slot *slots,
                struct error *err);
