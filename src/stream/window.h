/* A window of an output file, and the parts of pieces that lie in it. */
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

/* The part of a piece that lies in a window, in bytes from the start of the piece. */
struct overlap {
    const struct piece *piece;
    uint64_t from, to;
    uint8_t *out; /* where byte `from` goes */
};

/* Steps `overlap`, which starts zeroed, through the window's pieces that have bytes in it. */
bool next_overlap(struct window window, struct overlap *overlap);

/* The source elements that an overlap of a copied, cast or quantized tensor needs. */
struct tensor_span source_span(struct overlap overlap);

/* Copies to the window whatever it holds of the `size` bytes at `offset` in the piece. */
void put_bytes(struct overlap overlap, uint64_t offset, const void *bytes, size_t size);

static inline uint64_t code_row_bytes(const struct piece *piece)
{
    return piece->size / piece->shape.dims[0];
}
