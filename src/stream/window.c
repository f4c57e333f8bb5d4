#include "src/stream/window.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "quant/floats.h"
#include "quant/layer_math.h"
#include "src/plan/repack.h"

/* Values converted at a time: as F32 they stay in the first-level cache. */
enum { CHUNK = 4096 };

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

static size_t buffer_values(const struct plan *plan)
{
    return round_up(MAX(plan->widest_row, CHUNK), CHUNK);
}

uint64_t window_maker_bytes(const struct plan *plan)
{
    return WINDOW_BYTES + READER_BYTES + buffer_values(plan) * (3 * sizeof(float) + 1);
}

struct window_maker window_maker_make(const struct plan *plan, const struct kernels *kernels)
{
    struct window_maker maker = {
        .plan = plan,
        .reader = reader_make(kernels),
        .bytes = must(aligned_alloc(2 * MIB, WINDOW_BYTES)),
        .values = allocate_floats(buffer_values(plan)),
        .column_factors = allocate_floats(buffer_values(plan)),
        .row_divisors = allocate_floats(buffer_values(plan)),
        .codes = allocate(buffer_values(plan), 1),
    };

    /* With huge pages a direct write is a few large segments, not a thousand small ones. */
    madvise(maker.bytes, WINDOW_BYTES, MADV_HUGEPAGE);
    return maker;
}

void window_maker_release(struct window_maker *maker)
{
    reader_release(&maker->reader);
    free(maker->bytes);
    free(maker->values);
    free(maker->codes);
    free(maker->column_factors);
    free(maker->row_divisors);
}

static const struct piece *first_piece(struct window window)
{
    size_t low = 0, high = window.file->piece_count;

    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(window.file->pieces[middle].offset <= window.begin ? &low : &high) = middle;
    }
    return &window.file->pieces[low];
}

/* Steps `overlap`, which starts zeroed, through the window's pieces that have bytes in it. */
static bool next_overlap(struct window window, struct overlap *overlap)
{
    const struct piece *piece = overlap->piece ? overlap->piece + 1 : first_piece(window);
    const struct piece *end = window.file->pieces + window.file->piece_count;

    while (piece < end && !piece->size)
        piece++;
    if (piece == end || piece->offset >= window.end)
        return false;
    overlap->piece = piece;
    overlap->from = MAX(window.begin, piece->offset) - piece->offset;
    overlap->to = MIN(window.end - piece->offset, piece->size);
    return true;
}

static uint64_t code_row_bytes(const struct piece *piece)
{
    return piece->size / piece->shape.dims[0];
}

/* The source elements that an overlap of a copied, cast or quantized tensor needs. */
static struct span source_span(struct overlap overlap)
{
    const struct piece *piece = overlap.piece;
    uint64_t base = piece->first_row * piece->tensor->cols, width = dtype_bytes(piece->dtype);

    if (piece->recipe != RECIPE_QUANTIZE)
        return (struct span){ piece->tensor, base + overlap.from / width,
                              base + overlap.to / width };
    uint64_t first = overlap.from / code_row_bytes(piece);
    return span_of_rows(piece->tensor, piece->first_row + first,
                        divide_up(overlap.to, code_row_bytes(piece)) - first);
}

static int load_divisors(struct divisors divisors, float *out, struct error *err)
{
    return divisors.file
               ? input_read(divisors.file, divisors.offset, out, divisors.count * sizeof *out, err)
               : 0;
}

/* Reads the span's next values into maker->values, as smoothing leaves them. A folded piece is
 * read no further than the end of a row. Returns how many values, at most `most`, or -1. */
static ssize_t read_values(struct window_maker *maker, const struct piece *piece, struct span *span,
                           size_t most, struct error *err)
{
    const struct fold *fold = piece->fold;
    uint64_t cols = piece->tensor->shape.rank < 2 ? 1 : piece->tensor->cols;
    uint64_t row = span->next / cols - piece->first_row, col = span->next % cols;
    size_t count = MIN(fold ? MIN(most, cols - col) : most, span->end - span->next);

    if (reader_read(&maker->reader, span, maker->values, count, err))
        return -1;
    if (fold && fold->columns.file)
        multiply_each(maker->values, maker->values, maker->column_factors + col, count);
    if (fold && fold->rows.file && row % fold->map.period >= fold->map.skip) {
        uint64_t channel =
            row / fold->map.period * fold->map.stride + row % fold->map.period - fold->map.skip;
        scale_all(maker->values, count, 1 / maker->row_divisors[channel]);
    }
    return (ssize_t)count;
}

static int overflows_f16(const struct tensor *tensor, float magnitude, struct error *err)
{
    return refuse(err, "%s: %s holds %.6g, which overflows FP16 (at most 65504); use --dtype bf16",
                  tensor->data->file->path, tensor->name, magnitude);
}

/* Looks for values that are not finite, or would not stay so in `dtype`. */
static int check_values(struct window_maker *maker, const struct tensor *tensor, size_t count,
                        enum dtype dtype, struct error *err)
{
    float most = maker->reader.kernels->max_magnitude(maker->values, count);

    if (!isfinite(most)) {
        maker->on_non_finite(maker->context, tensor);
        most = 0;
        for (size_t i = 0; i < count; i++)
            if (isfinite(maker->values[i]))
                most = fmaxf(most, fabsf(maker->values[i]));
    }
    return dtype == DTYPE_F16 && most >= F16_OVERFLOW ? overflows_f16(tensor, most, err) : 0;
}

static int fill_copy(struct window_maker *maker, struct overlap overlap, struct error *err)
{
    const struct tensor *tensor = overlap.piece->tensor;
    enum dtype dtype = overlap.piece->dtype;
    struct span span = source_span(overlap);
    uint64_t count = span.end - span.next;

    if (reader_copy(&maker->reader, tensor->data->file, element_offset(tensor, span.next),
                    overlap.out, overlap.to - overlap.from, err))
        return -1;
    for (uint64_t at = 0; at < count && is_plain_float(dtype); at += CHUNK) {
        size_t n = MIN(count - at, (uint64_t)CHUNK);
        widen(maker->reader.kernels, dtype, maker->values, overlap.out + at * dtype_bytes(dtype),
              n);
        if (check_values(maker, tensor, n, dtype, err))
            return -1;
    }
    return 0;
}

static int fill_cast(struct window_maker *maker, struct overlap overlap, struct error *err)
{
    enum dtype dtype = overlap.piece->dtype;

    for (struct span span = source_span(overlap); span.next < span.end;) {
        ssize_t n = read_values(maker, overlap.piece, &span, CHUNK, err);
        if (n < 0 || check_values(maker, span.tensor, n, dtype, err))
            return -1;
        narrow(maker->reader.kernels, dtype, overlap.out, maker->values, n);
        overlap.out += n * dtype_bytes(dtype);
    }
    return 0;
}

/* Copies to the window whatever it holds of the `size` bytes at `offset` in the piece. */
static void put_bytes(struct overlap overlap, uint64_t offset, const void *bytes, size_t size)
{
    uint64_t from = MAX(offset, overlap.from), to = MIN(offset + size, overlap.to);
    memcpy(overlap.out + (from - overlap.from), (const uint8_t *)bytes + (from - offset),
           to - from);
}

static int quantize_row(struct window_maker *maker, const struct piece *piece, uint64_t row,
                        uint8_t *out, struct row_slot *slot, struct error *err)
{
    const struct kernels *kernels = maker->reader.kernels;
    const struct tensor *tensor = piece->tensor;
    float most = kernels->max_magnitude(maker->values, tensor->cols);
    bool is_f16 = maker->plan->dtype == DTYPE_F16, is_fp8 = piece->dtype == DTYPE_E4M3;

    if (!isfinite(most))
        return refuse(err,
                      "%s: %s holds NaN or infinity in row %" PRIu64
                      ", so it cannot be quantized; download the file again",
                      tensor->data->file->path, tensor->name, piece->first_row + row);
    if (is_f16 && most >= F16_OVERFLOW)
        return overflows_f16(tensor, most, err);
    slot->scale =
        symmetric_scale(most, is_fp8 ? E4M3_LARGEST : INT8_LARGEST, precision_of(maker->plan));

    quantize_kernel *kernel = is_fp8                     ? kernels->to_e4m3
                              : piece->dtype == DTYPE_I8 ? kernels->to_i8
                                                         : kernels->to_u8;
    kernel(out, maker->values, tensor->cols, slot->scale);
    return 0;
}

/* Takes over an INT8 source's codes, if its scale survives the output dtype. Returns whether it
 * did, or -1. */
static int keep_row(struct window_maker *maker, const struct piece *piece, uint64_t row,
                    uint8_t *out, struct row_slot *slot, struct error *err)
{
    const struct tensor *tensor = piece->tensor;
    uint64_t source_row = piece->first_row + row;
    struct affine grid;

    if (!maker->plan->is_repack || piece->dtype == DTYPE_E4M3 || !has_row_codes(tensor))
        return false;
    if (read_row_grid(tensor, source_row, &grid, err))
        return -1;
    float loaded = nearest_scale(grid.scale, precision_of(maker->plan));
    if (grid.zero_point != 0 || !(fabsf(loaded - grid.scale) <= 0x1p-8f * grid.scale && loaded > 0))
        return false;
    if (reader_copy(&maker->reader, tensor->data->file,
                    element_offset(tensor, source_row * tensor->cols), out, tensor->cols, err))
        return -1;
    for (size_t i = 0; tensor->is_packed != (piece->dtype == DTYPE_I32) && i < tensor->cols; i++)
        out[i] ^= 0x80;
    slot->scale = grid.scale;
    return true;
}

static int make_row(struct window_maker *maker, const struct piece *piece, struct span *span,
                    uint64_t row, uint8_t *out, struct row_slot *slot, struct error *err)
{
    size_t cols = piece->tensor->cols;

    if (read_values(maker, piece, span, cols, err) < 0)
        return -1;
    int is_kept = keep_row(maker, piece, row, out, slot, err);
    if (is_kept < 0 || (!is_kept && quantize_row(maker, piece, row, out, slot, err)))
        return -1;
    memset(out + cols, 0, code_row_bytes(piece) - cols);
    slot->code_sum = piece->sums_codes ? sum_of_codes((const int8_t *)out, cols) : 0;
    return 0;
}

/* A row that two windows share is computed by both; the one with its start keeps the slot. */
static int fill_codes(struct window_maker *maker, struct overlap overlap, struct row_slot *slots,
                      struct error *err)
{
    const struct piece *piece = overlap.piece;
    uint64_t size = code_row_bytes(piece);
    struct span span = source_span(overlap);

    for (uint64_t row = overlap.from / size; span.next < span.end; row++) {
        uint64_t offset = row * size;
        bool is_inside = offset >= overlap.from && offset + size <= overlap.to;
        uint8_t *out = is_inside ? overlap.out + (offset - overlap.from) : maker->codes;
        struct row_slot slot;

        if (make_row(maker, piece, &span, row, out, &slot, err))
            return -1;
        if (!is_inside)
            put_bytes(overlap, offset, out, size);
        if (offset >= overlap.from)
            slots[piece->first_slot + row] = slot;
    }
    return 0;
}

/* The device computes (sum of input code * weight code + this) * input scale * weight scale. */
static int integer_bias(struct window_maker *maker, const struct piece *piece, uint64_t row,
                        struct row_slot slot, int32_t *out, struct error *err)
{
    struct affine input = *piece->input_grid;

    maker->values[0] = 0;
    if (piece->tensor &&
        read_values(maker, piece, &(struct span){ piece->tensor, row, row + 1 }, 1, err) < 0)
        return -1;
    double value = rint((double)maker->values[0] / (input.scale * slot.scale) -
                        (double)input.zero_point * slot.code_sum);
    if (!(fabs(value) <= INT32_MAX))
        return refuse(err,
                      "%s: row %" PRIu64
                      " has a bias too large for its weights to be static; --skip that layer",
                      piece->name, row);
    *out = (int32_t)value;
    return 0;
}

static int fill_by_product(struct window_maker *maker, struct overlap overlap,
                           const struct row_slot *slots, struct error *err)
{
    const struct piece *piece = overlap.piece;
    size_t width = dtype_bytes(piece->dtype);

    for (uint64_t row = overlap.from / width; row * width < overlap.to; row++) {
        struct row_slot slot = slots[piece->first_slot + row];
        float scale = piece->recipe == RECIPE_OUTPUT_SCALES ? piece->input_grid->scale * slot.scale
                                                            : slot.scale;
        int32_t element[2] = { 0, 0 };
        if (piece->recipe != RECIPE_INTEGER_BIAS)
            narrow(maker->reader.kernels, piece->dtype == DTYPE_I64 ? DTYPE_F32 : piece->dtype,
                   element, &scale, 1);
        else if (integer_bias(maker, piece, row, slot, element, err))
            return -1;
        put_bytes(overlap, row * width, element, width);
    }
    return 0;
}

static int fill_overlap(struct window_maker *maker, struct overlap overlap, struct row_slot *slots,
                        struct error *err)
{
    const struct piece *piece = overlap.piece;

    if (piece->fold && (load_divisors(piece->fold->columns, maker->column_factors, err) ||
                        load_divisors(piece->fold->rows, maker->row_divisors, err)))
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
        return fill_copy(maker, overlap, err);
    case RECIPE_CAST:
        return fill_cast(maker, overlap, err);
    case RECIPE_QUANTIZE:
        return fill_codes(maker, overlap, slots, err);
    default:
        return fill_by_product(maker, overlap, slots, err);
    }
}

int window_fill(struct window_maker *maker, struct window window, struct row_slot *slots,
                struct error *err)
{
    for (struct overlap overlap = { 0 }; next_overlap(window, &overlap);) {
        overlap.out = maker->bytes + (overlap.piece->offset + overlap.from - window.begin);
        if (fill_overlap(maker, overlap, slots, err))
            return -1;
    }
    return 0;
}

void window_advise(struct window window, int advice)
{
    for (struct overlap overlap = { 0 }; next_overlap(window, &overlap);) {
        enum recipe recipe = overlap.piece->recipe;
        if (recipe != RECIPE_COPY && recipe != RECIPE_CAST && recipe != RECIPE_QUANTIZE)
            continue;
        struct span span = source_span(overlap);
        const struct stored_tensor *scale = span.tensor->scale;
        input_advise(span.tensor->data->file, element_offset(span.tensor, span.next),
                     element_offset(span.tensor, span.end), advice);
        if (scale && overlap.from == 0 && overlap.piece->first_row == 0)
            input_advise(scale->file, scale->offset, scale->offset + scale->size, advice);
    }
}
