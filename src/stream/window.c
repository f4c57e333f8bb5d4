#include "src/stream/window.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "formats/download.h"
#include "quant/floats.h"
#include "quant/layer_math.h"

/* Values converted at a time: as F32 they stay in the first-level cache. */
enum { CHUNK = 4096 };

/* The part of a piece that lies in a window, in bytes from the start of the piece. */
struct overlap {
    const struct piece *piece;
    uint64_t from, to;
    uint8_t *out; /* where byte `from` goes */
};

/* Some of a tensor's elements, or of a piece's rows. */
struct stretch {
    uint64_t first, count;
};

struct window window_of(const struct planned_file *file, uint64_t index)
{
    return (struct window){ file, index * WINDOW_BYTES,
                            MIN((index + 1) * WINDOW_BYTES, file->size) };
}

/* Steps `overlap`, which starts zeroed, through the window's pieces that have bytes in it. */
static bool next_overlap(struct window window, struct overlap *overlap)
{
    const struct piece *pieces = window.file->pieces;
    size_t count = window.file->piece_count;
    size_t i = overlap->piece ? (size_t)(overlap->piece - pieces) + 1
                              : last_at_most(pieces, count, offset, window.begin);

    while (i < count && !pieces[i].size)
        i++;
    if (i == count || pieces[i].offset >= window.end)
        return false;
    overlap->piece = &pieces[i];
    overlap->from = MAX(window.begin, pieces[i].offset) - pieces[i].offset;
    overlap->to = MIN(window.end - pieces[i].offset, pieces[i].size);
    return true;
}

/* Copies to the window whatever it holds of the `size` bytes at `offset` in the piece. */
static void put_bytes(struct overlap overlap, uint64_t offset, const void *bytes, size_t size)
{
    uint64_t from = MAX(offset, overlap.from), to = MIN(offset + size, overlap.to);
    memcpy(overlap.out + (from - overlap.from), (const uint8_t *)bytes + (from - offset),
           to - from);
}

static uint64_t row_bytes(const struct piece *piece)
{
    return piece->size / piece->shape.dims[0];
}

/* A row that two windows share is computed by both. */
static struct stretch rows_in(struct overlap overlap)
{
    uint64_t size = row_bytes(overlap.piece), first = overlap.from / size;
    return (struct stretch){ first, divide_up(overlap.to, size) - first };
}

/* The elements of the piece's tensor that an overlap is made of. */
static struct stretch source_of(struct overlap overlap)
{
    const struct piece *piece = overlap.piece;

    if (piece->recipe == RECIPE_COPY || piece->recipe == RECIPE_CAST) {
        uint64_t width = dtype_bytes(piece->dtype);
        return (struct stretch){ piece->first_row * piece->tensor->cols + overlap.from / width,
                                 (overlap.to - overlap.from) / width };
    }
    if (piece->recipe == RECIPE_QUANTIZE || piece->recipe == RECIPE_GROUP_SCALES) {
        struct stretch rows = rows_in(overlap);
        return (struct stretch){ (piece->first_row + rows.first) * piece->tensor->cols,
                                 rows.count * piece->tensor->cols };
    }
    return (struct stretch){ 0 };
}

void window_advise(struct window window, int advice)
{
    for (struct overlap overlap = { 0 }; next_overlap(window, &overlap);) {
        struct stretch source = source_of(overlap);
        advise_elements(overlap.piece->tensor, source.first, source.count, advice);
    }
}

static size_t buffer_values(const struct plan *plan)
{
    return round_up(MAX(plan->widest_row, CHUNK), CHUNK);
}

uint64_t filler_bytes(const struct plan *plan)
{
    return WINDOW_BYTES + READER_BYTES + buffer_values(plan) * (4 * sizeof(float) + 1);
}

struct filler filler_make(const struct plan *plan, const struct kernels *kernels)
{
    struct filler filler = {
        .plan = plan,
        .reader = reader_make(kernels),
        .bytes = must(aligned_alloc(2 * MIB, WINDOW_BYTES)),
        .values = allocate_floats(buffer_values(plan)),
        .codes = allocate(buffer_values(plan), 1),
        .scales = allocate_floats(buffer_values(plan)),
        .column_factors = allocate_floats(buffer_values(plan)),
        .row_divisors = allocate_floats(buffer_values(plan)),
    };

    /* With huge pages a direct write is a few large segments, not a thousand small ones. */
    madvise(filler.bytes, WINDOW_BYTES, MADV_HUGEPAGE);
    return filler;
}

void filler_release(struct filler *filler)
{
    reader_release(&filler->reader);
    free(filler->bytes);
    free(filler->values);
    free(filler->codes);
    free(filler->scales);
    free(filler->column_factors);
    free(filler->row_divisors);
}

static int load_divisors(struct divisors divisors, float *out, struct error *err)
{
    if (!divisors.file)
        return 0;
    return input_read(divisors.file, divisors.offset, out, divisors.count * sizeof *out, err);
}

/* Smooths filler->values, which are elements of the piece's tensor. */
static void fold_values(struct filler *filler, const struct piece *piece, struct stretch source)
{
    const struct fold *fold = piece->fold;
    uint64_t cols = piece->tensor->shape.rank < 2 ? 1 : piece->tensor->cols;

    for (uint64_t done = 0; done < source.count;) {
        uint64_t row = (source.first + done) / cols - piece->first_row;
        uint64_t col = (source.first + done) % cols, n = MIN(source.count - done, cols - col);
        float *values = filler->values + done;

        if (fold->columns.file)
            multiply_each(values, values, filler->column_factors + col, n);
        if (fold->rows.file && makes_channel(fold->map, row))
            scale_all(values, n, 1 / filler->row_divisors[channel_of(fold->map, row)]);
        done += n;
    }
}

/* Reads into filler->values, as smoothing leaves them. */
static int read_values(struct filler *filler, const struct piece *piece, struct stretch source,
                       struct error *err)
{
    if (reader_read_at(&filler->reader, piece->tensor, source.first, filler->values, source.count,
                       err))
        return -1;
    if (piece->fold)
        fold_values(filler, piece, source);
    return 0;
}

/* Looks for values that are not finite, or would not stay so in the piece's dtype. */
static int check_values(struct filler *filler, const struct piece *piece, size_t count,
                        struct error *err)
{
    float most = filler->reader.kernels->max_magnitude(filler->values, count);

    if (!isfinite(most)) {
        filler->on_non_finite(filler->context, piece->tensor);
        most = 0;
        for (size_t i = 0; i < count; i++)
            if (isfinite(filler->values[i]))
                most = fmaxf(most, fabsf(filler->values[i]));
    }
    if (piece->dtype == DTYPE_F16 && most >= F16_OVERFLOW)
        return overflows_f16(piece->tensor, most, err);
    return 0;
}

static int fill_copy(struct filler *filler, struct overlap overlap, struct error *err)
{
    const struct piece *piece = overlap.piece;
    struct stretch source = source_of(overlap);

    if (reader_unpack(&filler->reader, piece->tensor, source.first, overlap.out, source.count, err))
        return -1;
    if (!is_plain_float(piece->dtype))
        return 0;
    for (uint64_t done = 0; done < source.count; done += CHUNK) {
        size_t n = MIN(source.count - done, (uint64_t)CHUNK);
        widen(filler->reader.kernels, piece->dtype, filler->values,
              overlap.out + done * dtype_bytes(piece->dtype), n);
        if (check_values(filler, piece, n, err))
            return -1;
    }
    return 0;
}

static int fill_cast(struct filler *filler, struct overlap overlap, struct error *err)
{
    const struct piece *piece = overlap.piece;
    struct stretch source = source_of(overlap);

    for (uint64_t done = 0; done < source.count; done += CHUNK) {
        size_t n = MIN(source.count - done, (uint64_t)CHUNK);
        if (read_values(filler, piece, (struct stretch){ source.first + done, n }, err) ||
            check_values(filler, piece, n, err))
            return -1;
        narrow(filler->reader.kernels, piece->dtype, overlap.out + done * dtype_bytes(piece->dtype),
               filler->values, n);
    }
    return 0;
}

/* Takes over the source's codes and scales of a row, if those survive the output dtype. Returns
 * whether it did, or -1. */
static int keep_row(struct filler *filler, const struct piece *piece, uint64_t row, uint8_t *codes,
                    struct error *err)
{
    const struct tensor *tensor = piece->tensor;
    size_t width = group_width(piece->encoding, tensor->cols);
    struct affine grid;

    if (!piece->keeps_codes || !has_codes_like(tensor, piece->encoding))
        return false;
    for (size_t group = 0; group * width < tensor->cols; group++) {
        if (reader_read_grid(&filler->reader, tensor, row, group * width, &grid, err))
            return -1;
        float loaded = nearest_scale(grid.scale, precision_of(filler->plan));
        bool survives = loaded > 0 && fabsf(loaded - grid.scale) <= 0x1p-8f * grid.scale;
        if (grid.zero_point != 0 || !survives)
            return false;
        filler->scales[group] = grid.scale;
    }
    if (codes &&
        reader_unpack(&filler->reader, tensor, row * tensor->cols, codes, tensor->cols, err))
        return -1;
    return true;
}

static int round_row(struct filler *filler, const struct piece *piece, uint64_t row, uint8_t *codes,
                     struct error *err)
{
    const struct kernels *kernels = filler->reader.kernels;
    const struct tensor *tensor = piece->tensor;
    size_t width = group_width(piece->encoding, tensor->cols);

    if (read_values(filler, piece, (struct stretch){ row * tensor->cols, tensor->cols }, err))
        return -1;
    for (size_t group = 0; group * width < tensor->cols; group++) {
        size_t col = group * width, n = MIN(width, tensor->cols - col);
        float most = kernels->max_magnitude(filler->values + col, n);

        if (check_row(tensor, row, most, filler->plan->dtype, err))
            return -1;
        struct range range = { -most, most };
        filler->scales[group] = grid_for(piece->encoding, range, precision_of(filler->plan)).scale;
        if (codes)
            encode_values(kernels, piece->encoding->code, codes + col, filler->values + col, n,
                          filler->scales[group]);
    }
    return 0;
}

/* Sets filler->scales for a row of the piece, and its `codes` unless that is NULL. */
static int encode_row(struct filler *filler, const struct piece *piece, uint64_t row,
                      uint8_t *codes, struct error *err)
{
    int is_kept = keep_row(filler, piece, piece->first_row + row, codes, err);

    if (is_kept < 0)
        return -1;
    return is_kept ? 0 : round_row(filler, piece, piece->first_row + row, codes, err);
}

static int fill_codes(struct filler *filler, struct overlap overlap, struct row_slot *slots,
                      struct error *err)
{
    const struct piece *piece = overlap.piece;
    uint64_t size = row_bytes(piece), cols = piece->tensor->cols;
    struct stretch rows = rows_in(overlap);

    for (uint64_t row = rows.first; row < rows.first + rows.count; row++) {
        uint64_t offset = row * size;
        /* A row is made in its place if the window has room for all of it, a byte for each code. */
        bool is_in_place = offset >= overlap.from && offset + MAX(size, cols) <= overlap.to;
        uint8_t *codes = is_in_place ? overlap.out + (offset - overlap.from) : filler->codes;

        if (encode_row(filler, piece, row, codes, err))
            return -1;
        /* Of two windows that share a row, the one with its start fills the slot. */
        if (has_row_slots(piece) && offset >= overlap.from)
            slots[piece->first_slot + row] = (struct row_slot){
                filler->scales[0],
                piece->sums_codes ? sum_of_codes((const int8_t *)codes, cols) : 0,
            };
        if (piece->pack)
            piece->pack(codes, cols);
        if (!is_in_place)
            put_bytes(overlap, offset, codes, size);
    }
    return 0;
}

/* There are too many to keep from the codes' windows, so the source is read again. */
static int fill_group_scales(struct filler *filler, struct overlap overlap, struct error *err)
{
    const struct piece *piece = overlap.piece;
    struct stretch rows = rows_in(overlap);

    for (uint64_t row = rows.first; row < rows.first + rows.count; row++) {
        if (encode_row(filler, piece, row, NULL, err))
            return -1;
        narrow(filler->reader.kernels, piece->dtype, filler->values, filler->scales,
               piece->shape.dims[1]);
        put_bytes(overlap, row * row_bytes(piece), filler->values, row_bytes(piece));
    }
    return 0;
}

/* The device computes (sum of input code * weight code + this) * input scale * weight scale. */
static int integer_bias(struct filler *filler, const struct piece *piece, uint64_t row,
                        struct row_slot slot, int32_t *out, struct error *err)
{
    struct affine input = *piece->input_grid;

    filler->values[0] = 0;
    if (piece->tensor && read_values(filler, piece, (struct stretch){ row, 1 }, err))
        return -1;
    double value = rint((double)filler->values[0] / (input.scale * slot.scale) -
                        (double)input.zero_point * slot.code_sum);
    if (!(fabs(value) <= INT32_MAX))
        return refuse(err,
                      "%s: row %" PRIu64
                      " has a bias too large for its weights to be static; --skip that layer",
                      piece->name, row);
    *out = (int32_t)value;
    return 0;
}

static int fill_by_product(struct filler *filler, struct overlap overlap,
                           const struct row_slot *slots, struct error *err)
{
    const struct piece *piece = overlap.piece;
    size_t width = dtype_bytes(piece->dtype);

    for (uint64_t row = overlap.from / width; row * width < overlap.to; row++) {
        struct row_slot slot = slots[piece->first_slot + row];
        int32_t element[2] = { 0, 0 };

        if (piece->recipe == RECIPE_OUTPUT_SCALES)
            slot.scale *= piece->input_grid->scale;
        if (piece->recipe != RECIPE_INTEGER_BIAS)
            narrow(filler->reader.kernels, piece->dtype == DTYPE_I64 ? DTYPE_F32 : piece->dtype,
                   element, &slot.scale, 1);
        else if (integer_bias(filler, piece, row, slot, element, err))
            return -1;
        put_bytes(overlap, row * width, element, width);
    }
    return 0;
}

static int fill_overlap(struct filler *filler, struct overlap overlap, struct row_slot *slots,
                        struct error *err)
{
    const struct piece *piece = overlap.piece;
    struct stretch source = source_of(overlap);

    reader_expect(&filler->reader, piece->tensor, source.first, source.count);
    if (piece->fold && (load_divisors(piece->fold->columns, filler->column_factors, err) ||
                        load_divisors(piece->fold->rows, filler->row_divisors, err)))
        return -1;
    switch (piece->recipe) {
    case RECIPE_BYTES:
        put_bytes(overlap, 0, piece->bytes, piece->size);
        return 0;
    case RECIPE_ZEROS:
        memset(overlap.out, 0, overlap.to - overlap.from);
        return 0;
    case RECIPE_COPY_FILE:
        return input_read(piece->file, overlap.from, overlap.out, overlap.to - overlap.from, err);
    case RECIPE_COPY:
        return fill_copy(filler, overlap, err);
    case RECIPE_CAST:
        return fill_cast(filler, overlap, err);
    case RECIPE_QUANTIZE:
        return fill_codes(filler, overlap, slots, err);
    case RECIPE_GROUP_SCALES:
        return fill_group_scales(filler, overlap, err);
    default:
        return fill_by_product(filler, overlap, slots, err);
    }
}

int window_fill(struct filler *filler, struct window window, struct row_slot *slots,
                struct error *err)
{
    for (struct overlap overlap = { 0 }; next_overlap(window, &overlap);) {
        overlap.out = filler->bytes + (overlap.piece->offset + overlap.from - window.begin);
        if (fill_overlap(filler, overlap, slots, err))
            return -1;
    }
    return 0;
}
