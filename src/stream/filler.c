#include "src/stream/filler.h"

#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "formats/view.h"
#include "quant/int4.h"
#include "quant/layer_math.h"

static size_t buffer_values(const struct plan *plan)
{
    return round_up(MAX(plan->widest_row, CHUNK), CHUNK);
}

static size_t panel_bytes(const struct plan *plan)
{
    for (size_t i = 0; i < plan->source->tensors.count; i++)
        if (is_transposed_view(&plan->source->tensors.items[i]))
            return PANEL_BYTES;
    for (size_t i = 0; i < plan->linear_count; i++)
        if (is_transposed_view(plan->linears[i].linear->tensor))
            return PANEL_BYTES;
    return 0;
}

static size_t batch_bytes(const struct plan *plan)
{
    return expert_layout_of(plan->source->config)->is_transposed ? buffer_values(plan) * BATCH_BYTES
                                                                 : 0;
}

uint64_t filler_bytes(const struct plan *plan)
{
    return WINDOW_BYTES + READER_BYTES + buffer_values(plan) * (5 * sizeof(float) + 3) +
           panel_bytes(plan) + batch_bytes(plan);
}

struct filler filler_make(const struct plan *plan, const struct kernels *kernels)
{
    struct filler filler = {
        .plan = plan,
        .reader = reader_make(kernels),
        .bytes = must(aligned_alloc(2 * MIB, WINDOW_BYTES)),
        .values = allocate_floats(buffer_values(plan)),
        .codes = allocate(buffer_values(plan), 2),
        .grids = allocate(buffer_values(plan) / sizeof(struct affine), sizeof(struct affine)),
        .scales = allocate_floats(buffer_values(plan)),
        .column_factors = allocate_floats(buffer_values(plan)),
        .row_divisors = allocate_floats(buffer_values(plan)),
        .importance = allocate_floats(buffer_values(plan)),
        .batch = allocate(batch_bytes(plan), 1),
    };

    if (panel_bytes(plan))
        filler.reader.panel.bytes = allocate(PANEL_BYTES, 1);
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
    free(filler->grids);
    free(filler->scales);
    free(filler->column_factors);
    free(filler->row_divisors);
    free(filler->importance);
    free(filler->batch);
    free(filler->reader.panel.bytes);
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
        if (fold->offset != 0)
            *values = (fold->offset + *values) / filler->row_divisors[row] - fold->offset;
        else if (fold->rows.file && makes_channel(fold->map, row))
            scale_all(values, n, 1 / filler->row_divisors[channel_of(fold->map, row)]);
        done += n;
    }
}

int filler_read(struct filler *filler, const struct piece *piece, struct stretch source,
                struct error *err)
{
    if (reader_read_at(&filler->reader, piece->tensor, source.first, filler->values, source.count,
                       err))
        return -1;
    if (piece->fold)
        fold_values(filler, piece, source);
    return 0;
}

static bool has_importance(const struct piece *piece)
{
    return piece->fold && piece->fold->columns.file && piece->encoding &&
           piece->encoding->code == CODE_INT4;
}

int filler_begin(struct filler *filler, const struct piece *piece, struct stretch source,
                 struct error *err)
{
    reader_expect(&filler->reader, piece->tensor, source.first, source.count);
    if (!piece->fold)
        return 0;
    if (load_divisors(piece->fold->columns, filler->column_factors, err))
        return -1;
    if (has_importance(piece))
        for (size_t col = 0; col < piece->fold->columns.count; col++)
            filler->importance[col] = smoothed_importance(filler->column_factors[col]);
    return load_divisors(piece->fold->rows, filler->row_divisors, err);
}

/* What a source's scale is written as, or NaN if it cannot be. Some makers of W4A16 use negative
 * scales, and scales of 0. */
static float kept_scale(const struct filler *filler, const struct encoding *encoding,
                        struct affine grid)
{
    bool is_w4a8 = encoding->code == CODE_INT4 && !encoding->block.cols;
    float loaded = is_w4a8 ? nearest_int4_scale(fabsf(grid.scale))
                           : nearest_scale(grid.scale, precision_of(filler->plan));
    bool survives = fabsf(loaded - grid.scale) <= 0x1p-8f * fabsf(grid.scale);

    if (grid.zero_point != 0 || !survives || (loaded <= 0 && !encoding->block.cols))
        return NAN;
    return is_w4a8 ? loaded : grid.scale;
}

int filler_keep_row(struct filler *filler, const struct piece *piece, uint64_t row, uint8_t *codes,
                    struct error *err)
{
    const struct tensor *tensor = piece->tensor;
    size_t width = group_width(piece->encoding, tensor->cols);

    if (!piece->keeps_codes || !has_codes_like(tensor, piece->encoding))
        return false;
    if (reader_read_grids(&filler->reader, tensor, row, filler->grids, err))
        return -1;
    size_t groups = divide_up(tensor->cols, width),
           step = divide_up(tensor->grid.block.cols, width);
    for (size_t own = 0, group = 0; group < groups; own++) {
        float scale = kept_scale(filler, piece->encoding, filler->grids[own]);
        if (isnan(scale))
            return false;
        for (size_t end = MIN(group + step, groups); group < end; group++)
            filler->scales[group] = scale;
    }
    if (codes &&
        reader_unpack(&filler->reader, tensor, row * tensor->cols, codes, tensor->cols, err))
        return -1;
    return true;
}

int filler_round_row(struct filler *filler, const struct piece *piece, uint64_t row, uint8_t *codes,
                     struct error *err)
{
    const struct kernels *kernels = filler->reader.kernels;
    const struct tensor *tensor = piece->tensor;

    if (filler_read(filler, piece, (struct stretch){ row * tensor->cols, tensor->cols }, err))
        return -1;
    float most = kernels->max_magnitude(filler->values, tensor->cols);
    if (check_row(tensor, row, most, filler->plan->dtype, err))
        return -1;
    find_row_scales(kernels, piece->encoding, filler->scales, filler->values,
                    has_importance(piece) ? filler->importance : NULL, tensor->cols, most,
                    precision_of(filler->plan));
    if (codes)
        encode_row(kernels, piece->encoding, codes, filler->values, tensor->cols, filler->scales);
    return 0;
}

int filler_encode_row(struct filler *filler, const struct piece *piece, uint64_t row,
                      uint8_t *codes, struct error *err)
{
    int is_kept = filler_keep_row(filler, piece, piece->first_row + row, codes, err);

    if (is_kept < 0)
        return -1;
    return is_kept ? 0 : filler_round_row(filler, piece, piece->first_row + row, codes, err);
}
