/* Computes a window of an output file from the recipes of the pieces that lie in it. */
#pragma once

#include "src/stream/filler.h"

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

/* Fills filler->bytes. `slots` are the file's; a window with by-products needs every window
 * before it to be done. */
int window_fill(struct filler *filler, struct window window, struct row_slot *slots,
                struct error *err);
