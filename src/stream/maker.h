/* Computes the bytes of a window from the plan's recipes. */
#pragma once

#include "src/stream/window.h"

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

/* For the recipes. Reads the span's next values into maker->values, as smoothing leaves them. A
 * folded piece is read no further than the end of a row. Returns how many values, or -1. */
ssize_t read_values(struct window_maker *maker, const struct piece *piece, struct tensor_span *span,
                    size_t most, struct error *err);

/* The recipes of quantized layers, in codes.c. */
int fill_codes(struct window_maker *maker, struct overlap overlap, struct row_slot *slots,
               struct error *err);
int fill_by_product(struct window_maker *maker, struct overlap overlap,
                    const struct row_slot *slots, struct error *err);
