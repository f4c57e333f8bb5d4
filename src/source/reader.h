/* Reads logical tensors, whatever their storage. Elements are counted row by row. */
#pragma once

#include "formats/hub/staging.h"
#include "quant/matrix.h"
#include "src/source/codec.h"
#include "src/source/numbers.h"

/* One thread's. */
struct reader {
    const struct kernels *kernels;
    bool prefers_copies; /* to mappings; see struct mapping */
    struct mapping views[PART_COUNT];
    struct {
        const struct tensor *tensor;
        uint64_t first, end; /* elements */
        uint64_t data_end;   /* bytes */
    } expected;
    struct panel panel;
    struct band band;
};

/* The most memory that a reader holds, without a panel. */
#define READER_BYTES (3 * MIB)

struct reader reader_make(const struct kernels *kernels);
void reader_release(struct reader *reader);

/* Fills `out` with the values of the tile that starts at `row` and `col`. */
int reader_read_tile(struct reader *reader, const struct tensor *tensor, uint64_t row, uint64_t col,
                     struct matrix out, struct error *err);

/* Whether a tile is read far more quickly if it has many rows. */
bool is_stored_by_columns(const struct tensor *tensor);

/* Reads `count` values from element `first` on. */
int reader_read_at(struct reader *reader, const struct tensor *tensor, uint64_t first, float *out,
                   size_t count, struct error *err);

/* The same elements undecoded: in their own dtype, or if they are codes, a byte each, and integer
 * ones in two's complement. With a `packing`, only for INT4. */
int reader_unpack(struct reader *reader, const struct tensor *tensor, uint64_t first, void *out,
                  size_t count, struct error *err);

/* The scale and zero point of each group of a row, for a tensor whose `code` is not CODE_FLOAT. */
int reader_read_grids(struct reader *reader, const struct tensor *tensor, uint64_t row,
                      struct affine *grids, struct error *err);

/* Says that these elements are about to be read in small steps. Each step would otherwise map only
 * its own bytes. */
void reader_expect(struct reader *reader, const struct tensor *tensor, uint64_t first,
                   uint64_t count);

/* Adds the files that hold the tensor, which may be NULL. */
void queue_tensor(file_queue *queue, const struct tensor *tensor);

/* Passes POSIX_FADV_WILLNEED or _DONTNEED to the bytes that these elements need. */
void advise_elements(const struct tensor *tensor, uint64_t first, uint64_t count, int advice);

static inline void advise_rows(const struct tensor *tensor, uint64_t first, uint64_t count,
                               int advice)
{
    advise_elements(tensor, first * tensor->cols, count * tensor->cols, advice);
}
