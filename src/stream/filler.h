/* What a thread needs to fill windows: its buffers, and the values and codes of a piece's rows. */
#pragma once

#include "formats/manifest.h"
#include "src/plan/plan.h"
#include "src/source/reader.h"

/* Values converted at a time: as F32 they stay in the first-level cache. */
enum { CHUNK = 4096 };

/* Of a join that is transposed, as many rows are made at a time as fill this much of a column. */
enum { BATCH_BYTES = 64 };

/* Some of a tensor's elements, or of a piece's rows. */
struct stretch {
    uint64_t first, count;
};

/* One thread's buffers. */
struct filler {
    const struct plan *plan;
    struct reader reader;
    uint8_t *bytes;                       /* WINDOW_BYTES, aligned for direct I/O */
    float *values;                        /* of one row, or one chunk */
    uint8_t *codes;                       /* of two rows */
    float *scales;                        /* one for each group of a row */
    struct affine *grids;                 /* the source's, likewise */
    float *column_factors, *row_divisors; /* of the piece being folded */
    float *importance;                    /* of its columns, for INT4 */
    uint8_t *batch;                       /* rows that are about to be transposed */

    /* Told of each NaN or infinity that is carried over, at least once for each tensor. */
    void (*on_non_finite)(void *context, const struct tensor *tensor);
    void *context;
};

/* The most memory that a filler holds. */
uint64_t filler_bytes(const struct plan *plan);

struct filler filler_make(const struct plan *plan, const struct kernels *kernels);
void filler_release(struct filler *filler);

/* Comes before the functions below, for the elements of the piece's tensor that they will read. */
int filler_begin(struct filler *filler, const struct piece *piece, struct stretch source,
                 struct error *err);

/* Reads into filler->values, as smoothing leaves them. */
int filler_read(struct filler *filler, const struct piece *piece, struct stretch source,
                struct error *err);

/* Sets filler->scales for a row of the piece, and its `codes` unless that is NULL. */
int filler_encode_row(struct filler *filler, const struct piece *piece, uint64_t row,
                      uint8_t *codes, struct error *err);

/* Its two ways, for a row of the tensor. The first takes over the source's codes and scales, if
 * those survive the output dtype, and returns whether it did, or -1. */
int filler_keep_row(struct filler *filler, const struct piece *piece, uint64_t row, uint8_t *codes,
                    struct error *err);
int filler_round_row(struct filler *filler, const struct piece *piece, uint64_t row, uint8_t *codes,
                     struct error *err);
