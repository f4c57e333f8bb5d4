#include "src/stream/maker.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "quant/floats.h"
#include "quant/layer_math.h"

/* Values converted at a time: as F32 they stay in the first-level cache. */
enum { CHUNK = 4096 };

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

static int load_divisors(struct divisors divisors, float *out, struct error *err)
{
    return divisors.file
               ? input_read(divisors.file, divisors.offset, out, divisors.count * sizeof *out, err)
               : 0;
}

ssize_t read_values(struct window_maker *maker, const struct piece *piece, struct tensor_span *span,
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
    if (fold && fold->rows.file && makes_channel(fold->map, row))
        scale_all(maker->values, count, 1 / maker->row_divisors[channel_of(fold->map, row)]);
    return (ssize_t)count;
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
    struct tensor_span span = source_span(overlap);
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

    for (struct tensor_span span = source_span(overlap); span.next < span.end;) {
        ssize_t n = read_values(maker, overlap.piece, &span, CHUNK, err);
        if (n < 0 || check_values(maker, span.tensor, n, dtype, err))
            return -1;
        narrow(maker->reader.kernels, dtype, overlap.out, maker->values, n);
        overlap.out += n * dtype_bytes(dtype);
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
