#include "src/stream/window.h"

#include <fcntl.h>
#include <inttypes.h>

#include "quant/floats.h"

/* The part of a piece that lies in a window, in bytes from the start of the piece. */
struct overlap {
    const struct piece *piece;
    uint64_t from, to;
    uint8_t *out; /* where byte `from` goes */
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
    if (encodes_rows(piece->recipe)) {
        struct stretch rows = rows_in(overlap);
        uint64_t cols = piece->tensor->cols, packed = rows_packed_in(piece);
        return (struct stretch){ (piece->first_row + rows.first * packed) * cols,
                                 rows.count * packed * cols };
    }
    return (struct stretch){ 0 };
}

static uint64_t part_bytes(const struct piece *piece)
{
    return piece->size / piece->join->count;
}

/* The parts of a join that an overlap needs. */
static struct stretch parts_in(struct overlap overlap)
{
    const struct join *join = overlap.piece->join;
    uint64_t step = join->is_transposed ? join->per_slab : 1;
    uint64_t size = step * part_bytes(overlap.piece), first = overlap.from / size;

    return (struct stretch){ first * step, (divide_up(overlap.to, size) - first) * step };
}

/* A part is asked for where its slab starts, and dropped where that ends. */
static void advise_parts(struct overlap overlap, int advice)
{
    const struct join *join = overlap.piece->join;
    uint64_t step = join->is_transposed ? join->per_slab : 1;
    uint64_t size = step * part_bytes(overlap.piece);
    struct stretch parts = parts_in(overlap);

    for (uint64_t i = parts.first; i < parts.first + parts.count; i++) {
        const struct piece *part = &join->parts[i];
        uint64_t start = i / step * size;
        if (advice == POSIX_FADV_WILLNEED ? start >= overlap.from : start + size <= overlap.to)
            advise_elements(part->tensor, part->first_row * join->cols, join->rows * join->cols,
                            advice);
    }
}

void window_advise(struct window window, int advice)
{
    for (struct overlap overlap = { 0 }; next_overlap(window, &overlap);) {
        struct stretch source = source_of(overlap);
        if (overlap.piece->join)
            advise_parts(overlap, advice);
        else if (advice == POSIX_FADV_WILLNEED || !overlap.piece->is_read_again)
            advise_elements(overlap.piece->tensor, source.first, source.count, advice);
    }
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
        if (filler_read(filler, piece, (struct stretch){ source.first + done, n }, err) ||
            check_values(filler, piece, n, err))
            return -1;
        narrow(filler->reader.kernels, piece->dtype, overlap.out + done * dtype_bytes(piece->dtype),
               filler->values, n);
    }
    return 0;
}

/* Makes the codes of one of the piece's rows, which may pack two of its tensor's. */
static int encode_stored_row(struct filler *filler, const struct piece *piece, uint64_t row,
                             uint8_t *codes, struct row_slot *slots, struct error *err)
{
    uint64_t cols = piece->tensor->cols, count = rows_packed_in(piece);

    for (uint64_t i = 0; i < count; i++) {
        uint8_t *own = codes + i * cols;
        if (filler_encode_row(filler, piece, row * count + i, own, err))
            return -1;
        if (slots)
            slots[piece->first_slot + row * count + i] = (struct row_slot){
                filler->scales[0],
                piece->sums_codes ? sum_of_codes((const int8_t *)own, cols) : 0,
            };
    }
    if (piece->pack)
        piece->pack(codes, cols);
    return 0;
}

static int fill_codes(struct filler *filler, struct overlap overlap, struct row_slot *slots,
                      struct error *err)
{
    const struct piece *piece = overlap.piece;
    uint64_t size = row_bytes(piece), unpacked = rows_packed_in(piece) * piece->tensor->cols;
    struct stretch rows = rows_in(overlap);

    for (uint64_t row = rows.first; row < rows.first + rows.count; row++) {
        uint64_t offset = row * size;
        /* A row is made in its place if the window has room for all of it, a byte for each code. */
        bool is_in_place = offset >= overlap.from && offset + MAX(size, unpacked) <= overlap.to;
        uint8_t *codes = is_in_place ? overlap.out + (offset - overlap.from) : filler->codes;
        /* Of two windows that share a row, the one with its start fills the slots. */
        bool fills_slots = row_slots_of(piece) && offset >= overlap.from;

        if (encode_stored_row(filler, piece, row, codes, fills_slots ? slots : NULL, err))
            return -1;
        if (!is_in_place)
            put_bytes(overlap, offset, codes, size);
    }
    return 0;
}

/* Ascend's W4A8 kernel takes 8 from each input code, and this makes up for it. */
static float scale_bias(float scale, int32_t code_sum)
{
    return 8 * scale * (float)code_sum;
}

/* Puts a scale_bias for each equal share of the row's codes in place of its one scale. */
static void find_scale_biases(struct filler *filler, size_t cols, size_t shares)
{
    const int8_t *codes = (const int8_t *)filler->codes;
    float scale = filler->scales[0];

    for (size_t i = 0, width = cols / shares; i < shares; i++)
        filler->scales[i] = scale_bias(scale, sum_of_codes(codes + i * width, width));
}

/* For a piece with several numbers for each row. They are too many to keep from the codes' windows,
 * so the rows are encoded again. */
static int fill_by_encoding(struct filler *filler, struct overlap overlap, struct error *err)
{
    const struct piece *piece = overlap.piece;
    bool needs_codes = piece->recipe == RECIPE_SCALE_BIASES;
    struct stretch rows = rows_in(overlap);

    for (uint64_t row = rows.first; row < rows.first + rows.count; row++) {
        if (filler_encode_row(filler, piece, row, needs_codes ? filler->codes : NULL, err))
            return -1;
        if (needs_codes)
            find_scale_biases(filler, piece->tensor->cols, piece->shape.dims[1]);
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
    if (piece->tensor && filler_read(filler, piece, (struct stretch){ row, 1 }, err))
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
        if (piece->recipe == RECIPE_ROW_SCALE_BIAS)
            slot.scale = scale_bias(slot.scale, slot.code_sum);
        if (piece->recipe != RECIPE_INTEGER_BIAS)
            narrow(filler->reader.kernels, piece->dtype == DTYPE_I64 ? DTYPE_F32 : piece->dtype,
                   element, &slot.scale, 1);
        else if (integer_bias(filler, piece, row, slot, element, err))
            return -1;
        put_bytes(overlap, row * width, element, width);
    }
    return 0;
}

/* ---- Joins ---- */

/* What an overlap has of the `size` bytes at `offset` in its piece, as an overlap with `part`. */
static struct overlap overlap_with(struct overlap overlap, const struct piece *part,
                                   uint64_t offset, uint64_t size)
{
    uint64_t from = MAX(overlap.from, offset), to = MIN(overlap.to, offset + size);

    return (struct overlap){ part, from - offset, to - offset,
                             overlap.out + (from - overlap.from) };
}

/* Some rows and columns of a part, on their way to a transposed slab. */
struct batch {
    struct stretch rows, cols;
    uint64_t place, step; /* of the rows, in a row of the slab */
};

/* Fills filler->batch row by row. `slots` are the slab's, or NULL if another window fills them. */
static int encode_batch(struct filler *filler, const struct piece *part, struct batch batch,
                        struct row_slot *slots, struct error *err)
{
    for (uint64_t i = 0; i < batch.rows.count; i++) {
        uint64_t row = part->first_row + batch.rows.first + i;
        uint8_t *out = filler->batch + i * batch.cols.count;
        int is_kept = filler_keep_row(filler, part, row, filler->codes, err);
        if (is_kept < 0 || (!is_kept && filler_round_row(filler, part, row, NULL, err)))
            return -1;
        /* The scale takes all of the row, but only these columns need codes. */
        if (is_kept)
            memcpy(out, filler->codes + batch.cols.first, batch.cols.count);
        else
            encode_values(filler->reader.kernels, part->encoding->code, out,
                          filler->values + batch.cols.first, batch.cols.count, filler->scales[0]);
        if (slots)
            slots[batch.place + i * batch.step].scale = filler->scales[0];
    }
    return 0;
}

static int cast_batch(struct filler *filler, const struct piece *part, struct batch batch,
                      uint64_t cols, struct error *err)
{
    size_t width = dtype_bytes(part->dtype), size = batch.cols.count * width;
    uint64_t rows = batch.cols.count == cols ? batch.rows.count : 1; /* that adjoin */

    for (uint64_t i = 0; i < batch.rows.count; i += rows) {
        uint64_t from = ((batch.rows.first + i) * cols + batch.cols.first) * width;
        struct overlap run = { part, from, from + rows * size, filler->batch + i * size };
        if (fill_cast(filler, run, err))
            return -1;
    }
    return 0;
}

static inline void put_elements(struct overlap slab, uint64_t pitch, const uint8_t *elements,
                                struct batch batch, size_t width)
{
    enum { COLS_AHEAD = 8 };
    uint64_t size = slab.to - slab.from, step = batch.step * width;

    for (uint64_t col = 0; col < batch.cols.count; col++) {
        /* What lies before the window wraps around to a large offset. */
        uint64_t at = (batch.cols.first + col) * pitch + batch.place * width - slab.from;
        const uint8_t *in = elements + col * width;
        bool is_inside = at < size && at + batch.rows.count * step <= size;

        for (uint64_t ahead = 0; ahead <= batch.step; ahead++)
            __builtin_prefetch(slab.out + MIN(at + COLS_AHEAD * pitch + ahead * BATCH_BYTES, size),
                               1);
        for (uint64_t row = 0; row < batch.rows.count; row++)
            if (is_inside || at + row * step < size)
                memcpy(slab.out + (at + row * step), in + row * batch.cols.count * width, width);
    }
}

/* `slab` is an overlap with one part, but in the bytes of its whole slab. */
static int fill_transposed(struct filler *filler, struct overlap slab, const struct join *join,
                           size_t index, struct row_slot *slots, struct error *err)
{
    const struct piece *part = slab.piece;
    size_t width = dtype_bytes(part->dtype), pitch = join->per_slab * join->rows * width;
    struct batch batch = { .cols = { slab.from / pitch,
                                     divide_up(slab.to, pitch) - slab.from / pitch },
                           .step = join->is_interleaved ? join->per_slab : 1 };

    if (filler_begin(filler, part,
                     (struct stretch){ part->first_row * join->cols, join->rows * join->cols },
                     err))
        return -1;
    for (uint64_t row = 0; row < join->rows; row += batch.rows.count) {
        batch.rows = (struct stretch){ row, MIN(join->rows - row, BATCH_BYTES / width) };
        batch.place = join->is_interleaved ? row * batch.step + index : index * join->rows + row;
        if (part->encoding ? encode_batch(filler, part, batch, slab.from ? NULL : slots, err)
                           : cast_batch(filler, part, batch, join->cols, err))
            return -1;
        /* With a constant width, each memcpy() is one move. */
        if (width == 1)
            put_elements(slab, pitch, filler->batch, batch, 1);
        else if (width == 2)
            put_elements(slab, pitch, filler->batch, batch, 2);
        else
            put_elements(slab, pitch, filler->batch, batch, 4);
    }
    return 0;
}

static int fill_join(struct filler *filler, struct overlap overlap, struct row_slot *slots,
                     struct error *err)
{
    const struct join *join = overlap.piece->join;
    struct stretch parts = parts_in(overlap);
    uint64_t size = part_bytes(overlap.piece);

    for (uint64_t i = parts.first; i < parts.first + parts.count; i++) {
        const struct piece *part = &join->parts[i];
        uint64_t index = i % join->per_slab, first = i - index;
        if (join->is_transposed) {
            struct overlap slab = overlap_with(overlap, part, first * size, join->per_slab * size);
            struct row_slot *own =
                part->encoding ? slots + overlap.piece->first_slot + first * join->rows : NULL;
            if (fill_transposed(filler, slab, join, index, own, err))
                return -1;
        } else {
            struct overlap own = overlap_with(overlap, part, i * size, size);
            if (filler_begin(filler, part, source_of(own), err) || fill_cast(filler, own, err))
                return -1;
        }
    }
    return 0;
}

static int fill_overlap(struct filler *filler, struct overlap overlap, struct row_slot *slots,
                        struct error *err)
{
    const struct piece *piece = overlap.piece;

    if (filler_begin(filler, piece, source_of(overlap), err))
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
    case RECIPE_SCALE_BIASES:
        return fill_by_encoding(filler, overlap, err);
    case RECIPE_JOIN:
        return fill_join(filler, overlap, slots, err);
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
