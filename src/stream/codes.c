/* The codes of quantized layers, and what follows from them. */
#include <inttypes.h>

#include "formats/download.h"
#include "quant/floats.h"
#include "src/plan/repack.h"
#include "src/stream/maker.h"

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
                      ", so it cannot be quantized" DAMAGE_REMEDY,
                      tensor->data->file->path, tensor->name, piece->first_row + row);
    if (is_f16 && most >= F16_OVERFLOW)
        return overflows_f16(tensor, most, err);
    slot->scale = symmetric_scale(most, code_traits[is_fp8 ? CODE_E4M3 : CODE_INT8].largest,
                                  precision_of(maker->plan));

    quantize_kernel *kernel = is_fp8                     ? kernels->to_e4m3
                              : piece->dtype == DTYPE_I8 ? kernels->to_i8
                                                         : kernels->to_u8;
    kernel(out, maker->values, tensor->cols, slot->scale);
    return 0;
}

/* Takes over the source's codes, if its scale survives the output dtype. Returns whether it
 * did, or -1. */
static int keep_row(struct window_maker *maker, const struct piece *piece, uint64_t row,
                    uint8_t *out, struct row_slot *slot, struct error *err)
{
    const struct tensor *tensor = piece->tensor;
    uint64_t source_row = piece->first_row + row;
    struct affine grid;

    if (!piece->keeps_codes || !has_row_codes(tensor, piece->dtype))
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

static int make_row(struct window_maker *maker, const struct piece *piece, struct tensor_span *span,
                    uint64_t row, uint8_t *out, struct row_slot *slot, struct error *err)
{
    size_t cols = piece->tensor->cols;
    int is_kept = keep_row(maker, piece, row, out, slot, err);

    if (is_kept < 0 || (!is_kept && (read_values(maker, piece, span, cols, err) < 0 ||
                                     quantize_row(maker, piece, row, out, slot, err))))
        return -1;
    span->next += is_kept ? cols : 0;
    memset(out + cols, 0, code_row_bytes(piece) - cols);
    slot->code_sum = piece->sums_codes ? sum_of_codes((const int8_t *)out, cols) : 0;
    return 0;
}

/* A row that two windows share is computed by both; the one with its start keeps the slot. */
int fill_codes(struct window_maker *maker, struct overlap overlap, struct row_slot *slots,
               struct error *err)
{
    const struct piece *piece = overlap.piece;
    uint64_t size = code_row_bytes(piece);
    struct tensor_span span = source_span(overlap);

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
        read_values(maker, piece, &(struct tensor_span){ piece->tensor, row, row + 1 }, 1, err) < 0)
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

int fill_by_product(struct window_maker *maker, struct overlap overlap,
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
