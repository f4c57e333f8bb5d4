/* FP8 and INT8: a byte for each code, stored row by row, and a grid of scales.
 *
 * In STORAGE_INT8_IN_I32 each byte is 128 above its value, and a row is padded to whole words.
 * There a word of zero points holds those of four rows. */
#include <math.h>

#include "src/source/codec.h"
#include "src/source/numbers.h"

/* The most values decoded from one view: even with an F32 scale each, those fit in SCALE_SPAN. */
#define MAX_RUN (SCALE_SPAN / sizeof(float))

static bool is_packed(const struct tensor *tensor)
{
    return tensor->storage == STORAGE_INT8_IN_I32;
}

/* Where the code, the scale and the zero point of an element are, in bytes, scales and words. */
static uint64_t code_index(const struct tensor *tensor, uint64_t row, uint64_t col)
{
    return row * (is_packed(tensor) ? round_up(tensor->cols, 4) : tensor->cols) + col;
}

static uint64_t zero_index(const struct tensor *tensor, uint64_t row, uint64_t col)
{
    return scale_index(tensor, is_packed(tensor) ? row / 4 : row, col);
}

static void locate(const struct tensor *tensor, struct tile tile, struct byte_range *ranges)
{
    uint64_t last_row = tile.row + tile.rows - 1, last_col = tile.col + tile.cols - 1;

    ranges[PART_DATA] = (struct byte_range){ tensor->data, code_index(tensor, tile.row, tile.col),
                                             code_index(tensor, last_row, last_col) + 1 };
    ranges[PART_SCALE] = range_in(tensor->scale, scale_index(tensor, tile.row, tile.col),
                                  scale_index(tensor, last_row, last_col));
    if (tensor->zero_point)
        ranges[PART_ZERO_POINT] =
            range_in(tensor->zero_point, zero_index(tensor, tile.row, tile.col),
                     zero_index(tensor, last_row, last_col));
}

/* The scales and zero points of some blocks, side by side in one row. */
struct grids {
    uint64_t row, first_scale;
    const uint8_t *scales, *zeros;
    float divisor;
};

static int view_grids(const struct decoding *job, uint64_t row, uint64_t col, size_t blocks,
                      struct grids *grids)
{
    const struct tensor *tensor = job->tensor;

    *grids = (struct grids){ .row = row, .first_scale = scale_index(tensor, row, col) };
    grids->scales = view_numbers(job, PART_SCALE, tensor->scale, grids->first_scale, blocks);
    if (!grids->scales)
        return -1;
    if (tensor->zero_point) {
        grids->zeros = view_numbers(job, PART_ZERO_POINT, tensor->zero_point,
                                    zero_index(tensor, row, col), blocks);
        if (!grids->zeros)
            return -1;
    }
    return tensor->scale_divisor ? read_number(tensor->scale_divisor, &grids->divisor, job->err)
                                 : 0;
}

static inline int grid_at(const struct decoding *job, const struct grids *grids, size_t block,
                          struct affine *grid)
{
    const struct tensor *tensor = job->tensor;

    *grid = (struct affine){ .scale = number_at(tensor->scale->dtype, grids->scales, block) };
    if (tensor->scale_divisor)
        grid->scale /= grids->divisor;
    if (grids->zeros)
        grid->zero_point = is_packed(tensor)
                               ? (float)(grids->zeros[4 * block + grids->row % 4] - 128)
                               : number_at(tensor->zero_point->dtype, grids->zeros, block);
    return isfinite(grid->scale)
               ? 0
               : scale_not_finite(tensor->scale, grids->first_scale + block, job->err);
}

static int read_grids(const struct decoding *job)
{
    uint64_t width = job->tensor->grid.block.cols;
    struct affine *out = job->out;
    struct grids grids;

    for (uint64_t col = 0; col < job->tile.cols; col += width)
        if (view_grids(job, job->tile.row, job->tile.col + col, 1, &grids) ||
            grid_at(job, &grids, 0, out++))
            return -1;
    return 0;
}

static dequantize_kernel *kernel_for(const struct kernels *kernels, const struct tensor *tensor)
{
    if (tensor->code == CODE_INT8)
        return is_packed(tensor) ? kernels->from_u8 : kernels->from_i8;
    return tensor->code == CODE_E4M3 ? kernels->from_e4m3 : kernels->from_e5m2;
}

/* Decodes `count` codes that lie in one row. */
static int decode_run(const struct decoding *job, uint64_t row, uint64_t col, const uint8_t *codes,
                      float *out, size_t count)
{
    dequantize_kernel *kernel = kernel_for(job->kernels, job->tensor);
    uint64_t width = job->tensor->grid.block.cols, into_block = col % width;
    struct grids grids;
    struct affine grid;

    if (view_grids(job, row, col, divide_up(into_block + count, width), &grids))
        return -1;
    for (size_t block = 0, at = 0; at < count; block++) {
        size_t n = MIN(width - into_block, count - at);
        if (grid_at(job, &grids, block, &grid))
            return -1;
        if (grid.zero_point == 0) {
            kernel(out + at, codes + at, n, grid.scale);
        } else {
            kernel(out + at, codes + at, n, 1.0f);
            for (size_t i = at; i < at + n; i++)
                out[i] = (out[i] - grid.zero_point) * grid.scale;
        }
        at += n;
        into_block = 0;
    }
    return 0;
}

static void unpack_run(const struct tensor *tensor, const uint8_t *codes, uint8_t *out,
                       size_t count)
{
    uint8_t offset = is_packed(tensor) ? 128 : 0;

    for (size_t i = 0; i < count; i++)
        out[i] = codes[i] - offset;
}

static int read_tile(const struct decoding *job)
{
    const struct tensor *tensor = job->tensor;
    struct tile tile = job->tile;

    for (uint64_t row = tile.row; row < tile.row + tile.rows; row++) {
        for (uint64_t col = tile.col; col < tile.col + tile.cols; col += MAX_RUN) {
            size_t n = MIN(tile.col + tile.cols - col, MAX_RUN);
            size_t to = (row - tile.row) * job->stride + (col - tile.col);
            const uint8_t *codes =
                view_part(job, PART_DATA, tensor->data, code_index(tensor, row, col), n);
            if (!codes)
                return -1;
            if (job->unpacks)
                unpack_run(tensor, codes, (uint8_t *)job->out + to, n);
            else if (decode_run(job, row, col, codes, (float *)job->out + to, n))
                return -1;
        }
    }
    return 0;
}

const struct codec byte_codec = { locate, read_tile, read_grids };
