/* Codes with a `struct packing`: INT4 and FP4 in any order, and INT8 in GPTQ's or with a
 * group_index.
 *
 * A run of a row is first spread to a byte for each code: an INT8, or for E2M1 the E5M2 of the same
 * value. One call of a kernel then applies all of the run's scales. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "src/source/band.h"
#include "src/source/numbers.h"

enum { MAX_RUN = 4096, ROWS_AHEAD = 8, PREFETCHED_BYTES = 256 };
_Static_assert((int)MAX_ROW_GROUPS <= MAX_RUN, "a run has room for all of its row's scales");

const uint8_t nibble_values[][16] = {
    [READ_SIGNED] = { 0, 1, 2, 3, 4, 5, 6, 7, 0xf8, 0xf9, 0xfa, 0xfb, 0xfc, 0xfd, 0xfe, 0xff },
    [READ_OFFSET] = { 0xf8, 0xf9, 0xfa, 0xfb, 0xfc, 0xfd, 0xfe, 0xff, 0, 1, 2, 3, 4, 5, 6, 7 },
    /* 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives */
    [READ_E2M1] = { 0x00, 0x38, 0x3c, 0x3e, 0x40, 0x42, 0x44, 0x46, 0x80, 0xb8, 0xbc, 0xbe, 0xc0,
                    0xc2, 0xc4, 0xc6 },
};

static const float no_zero_points[MAX_RUN];

/* Part of a row. */
struct run {
    uint64_t row, col;
    size_t count;

    /* Divisions are slow beside a short run, so its columns are worked out once for all rows. */
    uint64_t first_group, into_group, group_count; /* with a group_index, all of the row's */
    uint64_t row_bytes;

    const uint8_t *codes;       /* a byte each */
    struct scale_groups groups; /* from first_group on */
    struct {
        uint8_t codes[MAX_RUN + 1]; /* a run may start in the middle of a byte */
        float scales[MAX_RUN], zero_points[MAX_RUN];
    } room;
};

/* The byte that has a code, in the orders that are not transposed. */
static uint64_t code_byte(const struct tensor *tensor, uint64_t row_bytes, uint64_t row,
                          uint64_t col)
{
    if (tensor->packing->order == ORDER_ROW_PAIRS)
        return row / 2 * tensor->cols + col;
    return row * row_bytes + col * tensor->packing->bits / 8;
}

/* Where a row's scales and zero points begin. */
static uint64_t first_scale(const struct tensor *tensor, uint64_t row)
{
    return tensor->grid.block.rows == 1 ? row * tensor->grid.cols : scale_index(tensor, row, 0);
}

static uint64_t first_zero_point(const struct tensor *tensor, uint64_t row)
{
    bool is_packed = tensor->zero_point->dtype == DTYPE_I32;

    return first_scale(tensor, is_packed ? row * tensor->packing->bits / 32 : row);
}

static struct byte_range all_of(const struct stored_tensor *stored)
{
    return (struct byte_range){ stored, 0, stored ? stored->size : 0 };
}

static void locate(const struct tensor *tensor, struct tile tile, struct byte_range *ranges)
{
    uint64_t last_row = tile.row + tile.rows - 1, last_group = tensor->grid.cols - 1;
    uint64_t row_bytes = tensor->data->size / tensor->rows;

    if (is_transposed_packing(tensor->packing)) {
        ranges[PART_DATA] = all_of(tensor->data);
        ranges[PART_SCALE] = all_of(tensor->scale);
        ranges[PART_ZERO_POINT] = all_of(tensor->zero_point);
        return;
    }
    ranges[PART_DATA] =
        (struct byte_range){ tensor->data, code_byte(tensor, row_bytes, tile.row, 0),
                             code_byte(tensor, row_bytes, last_row, tensor->cols - 1) + 1 };
    ranges[PART_SCALE] = range_in(tensor->scale, first_scale(tensor, tile.row),
                                  first_scale(tensor, last_row) + last_group);
    if (tensor->zero_point)
        ranges[PART_ZERO_POINT] = range_in(tensor->zero_point, first_zero_point(tensor, tile.row),
                                           first_zero_point(tensor, last_row) + last_group);
}

/* `bytes` starts with the byte that has the run's first code. */
static void spread_codes(const struct decoding *job, const uint8_t *bytes, struct run *run)
{
    const struct packing *packing = job->tensor->packing;
    const uint8_t *table = nibble_values[packing->reading];
    uint8_t *codes = run->room.codes;
    size_t count = run->count;

    run->codes = codes;
    if (packing->bits == 8) {
        uint8_t flip = packing->reading == READ_OFFSET ? 0x80 : 0;
        for (size_t i = 0; i < count; i++)
            codes[i] = bytes[i] ^ flip;
    } else if (packing->order == ORDER_ROW_PAIRS) {
        unsigned shift = run->row % 2 ? 0 : 4;
        assert(packing->reading == READ_SIGNED);
        for (size_t i = 0; i < count; i++)
            codes[i] = (uint8_t)((int8_t)(bytes[i] << shift) >> 4);
    } else {
        job->kernels->look_up_nibbles(codes, bytes, run->col % 2 + count, table);
        run->codes += run->col % 2;
    }
}

static int load_from_band(const struct decoding *job, struct run *run)
{
    const struct tensor *tensor = job->tensor;
    struct band_row row;

    if (band_find_row(job, run->row, &row))
        return -1;
    spread_codes(job, row.codes + (run->col - job->band->tile.col) * tensor->packing->bits / 8,
                 run);
    run->groups = (struct scale_groups){ tensor->grid.block.cols, row.scales, row.zero_points };
    run->groups = groups_from(run->groups, run->first_group);
    return 0;
}

static int apply_second_scale(const struct decoding *job, struct run *run)
{
    const struct tensor *tensor = job->tensor;
    const struct stored_tensor *second =
        tensor->scale_divisor ? tensor->scale_divisor : tensor->scale_factor;
    float *scales = run->room.scales;

    if (!second)
        return 0;
    uint64_t index = second->size > dtype_bytes(second->dtype) ? run->row : 0;
    const uint8_t *bytes = view_numbers(job, PART_EXTRA, second, index, 1);
    if (!bytes)
        return -1;
    float number = number_at(second->dtype, bytes, 0);
    if (!isfinite(number))
        return scale_not_finite(second, index, job->err);
    if (tensor->scale_divisor)
        for (size_t i = 0, count = run->group_count; i < count; i++)
            scales[i] /= number;
    else
        for (size_t i = 0, count = run->group_count; i < count; i++)
            scales[i] *= number;
    return 0;
}

static int load_scales(const struct decoding *job, struct run *run)
{
    const struct stored_tensor *stored = job->tensor->scale;
    uint64_t first = first_scale(job->tensor, run->row) + run->first_group,
             count = run->group_count;
    const uint8_t *bytes = view_numbers(job, PART_SCALE, stored, first, count);
    float *scales = run->room.scales;

    if (!bytes)
        return -1;
    __builtin_prefetch(bytes + ROWS_AHEAD * job->tensor->grid.cols * dtype_bytes(stored->dtype));
    widen_numbers(job->kernels, stored->dtype, scales, bytes, count);
    if (apply_second_scale(job, run))
        return -1;
    if (isfinite(job->kernels->max_magnitude(scales, count)))
        return 0;
    while (isfinite(*scales))
        scales++;
    return scale_not_finite(stored, first + (uint64_t)(scales - run->room.scales), job->err);
}

static int load_zero_points(const struct decoding *job, struct run *run)
{
    const struct tensor *tensor = job->tensor;
    const struct stored_tensor *stored = tensor->zero_point;
    uint64_t first = first_zero_point(tensor, run->row) + run->first_group,
             count = run->group_count;
    const uint8_t *bytes = view_numbers(job, PART_ZERO_POINT, stored, first, count);
    unsigned place = run->row % (32 / tensor->packing->bits);

    if (!bytes)
        return -1;
    run->groups.zero_points = run->room.zero_points;
    if (stored->dtype != DTYPE_I32) {
        widen_numbers(job->kernels, stored->dtype, run->room.zero_points, bytes, count);
        return 0;
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, bytes + i * sizeof word, sizeof word);
        run->room.zero_points[i] = unpack_zero_point(tensor->packing, word, place);
    }
    return 0;
}

static int load_from_rows(const struct decoding *job, struct run *run)
{
    const struct tensor *tensor = job->tensor;
    uint64_t first = code_byte(tensor, run->row_bytes, run->row, run->col);
    uint64_t size =
        code_byte(tensor, run->row_bytes, run->row, run->col + run->count - 1) + 1 - first;
    const uint8_t *bytes = view_part(job, PART_DATA, tensor->data, first, size);

    if (!bytes)
        return -1;
    /* The hardware does not foresee the rows of a narrow tile. */
    for (size_t at = 0; at < MIN(size, PREFETCHED_BYTES) + CACHE_LINE; at += CACHE_LINE)
        __builtin_prefetch(bytes + ROWS_AHEAD * run->row_bytes + at);
    spread_codes(job, bytes, run);
    run->groups =
        (struct scale_groups){ tensor->grid.block.cols, run->room.scales, no_zero_points };
    if (load_scales(job, run))
        return -1;
    return tensor->zero_point ? load_zero_points(job, run) : 0;
}

static void scale_in_order(const struct decoding *job, const struct run *run, float *out)
{
    group_kernel *kernel = job->tensor->packing->reading == READ_E2M1
                               ? job->kernels->from_e5m2_groups
                               : job->kernels->from_i8_groups;
    size_t head = run->into_group ? MIN(run->groups.width - run->into_group, run->count) : 0;

    if (head)
        kernel(out, run->codes, head, run->groups);
    kernel(out + head, run->codes + head, run->count - head, groups_from(run->groups, head > 0));
}

static int scale_by_index(const struct decoding *job, const struct run *run, float *out)
{
    const struct stored_tensor *stored = job->tensor->group_index;
    const uint8_t *indices = view_numbers(job, PART_EXTRA, stored, run->col, run->count);
    struct affine grids[MAX_ROW_GROUPS];

    if (!indices)
        return -1;
    for (size_t i = 0; i < run->group_count; i++)
        grids[i] = (struct affine){ run->groups.scales[i], run->groups.zero_points[i] };
    job->kernels->from_indexed_i8(out, run->codes, run->count, indices, grids, run->group_count);
    return 0;
}

static void set_columns(const struct tensor *tensor, struct run *run, uint64_t col, size_t count)
{
    uint64_t width = tensor->grid.block.cols;

    run->col = col;
    run->count = count;
    run->first_group = tensor->group_index ? 0 : col / width;
    run->into_group = col % width;
    run->group_count =
        tensor->group_index ? tensor->grid.cols : divide_up(run->into_group + count, width);
}

static int load_run(const struct decoding *job, struct run *run)
{
    return is_transposed_packing(job->tensor->packing) ? load_from_band(job, run)
                                                       : load_from_rows(job, run);
}

/* `place` counts elements of job->out. */
static int decode_run(const struct decoding *job, struct run *run, size_t place)
{
    if (load_run(job, run))
        return -1;
    if (job->unpacks) {
        memcpy((uint8_t *)job->out + place, run->codes, run->count);
        return 0;
    }
    float *out = (float *)job->out + place;
    if (job->tensor->group_index)
        return scale_by_index(job, run, out);
    scale_in_order(job, run, out);
    return 0;
}

static int read_tile(const struct decoding *job)
{
    struct tile tile = job->tile;
    struct run run;

    run.row_bytes = job->tensor->data->size / job->tensor->rows;
    for (uint64_t row = 0; row < tile.rows; row++) {
        for (uint64_t col = 0; col < tile.cols; col += MAX_RUN) {
            run.row = tile.row + row;
            if (row == 0 || tile.cols > MAX_RUN)
                set_columns(job->tensor, &run, tile.col + col, MIN(tile.cols - col, MAX_RUN));
            if (decode_run(job, &run, row * job->stride + col))
                return -1;
        }
    }
    return 0;
}

static int read_grids(const struct decoding *job)
{
    const struct tensor *tensor = job->tensor;
    struct affine *grids = job->out;
    struct run run;

    run.row = job->tile.row;
    run.row_bytes = tensor->data->size / tensor->rows;
    for (uint64_t col = 0; col < tensor->cols; col += MAX_RUN) {
        set_columns(tensor, &run, col, MIN(tensor->cols - col, MAX_RUN));
        if (load_run(job, &run))
            return -1;
        for (size_t i = 0; i < run.group_count; i++)
            grids[run.first_group + i] =
                (struct affine){ run.groups.scales[i], run.groups.zero_points[i] };
    }
    return 0;
}

const struct codec packed_codec = { locate, read_tile, read_grids };
