/* A band takes a short stretch of every stored row. That costs about the same however short the
 * stretch is, so a band has as many rows as fit: for most tensors, those of a whole window. */
#include "src/source/band.h"

#include <math.h>
#include <string.h>

#include "src/source/numbers.h"

enum { SIDE = BAND_SIDE, FEWEST_ROWS = 64, MOST_ROWS = BAND_MOST_ROWS };

/* With stored rows this long, a system call for each costs less than mapping all of their pages. */
#define FAR_APART (8 * KIB)

_Static_assert(SIDE *(MAX_TRANSPOSED_COLS + 2 * sizeof(float) * MAX_ROW_GROUPS +
                      (size_t)3 * CACHE_LINE) <= BAND_BYTES,
               "a band has room for the longest rows");

/* A row has its scales, its zero points and its codes. It is an odd number of cache lines long, so
 * that a column spreads over the cache's sets. */
static size_t row_pitch(const struct tensor *tensor, uint64_t cols)
{
    size_t size = 2 * tensor->grid.cols * sizeof(float) +
                  round_up(cols, (uint64_t)SIDE * SIDE) * tensor->packing->bits / 8;

    return round_up(size, (uint64_t)2 * CACHE_LINE) + CACHE_LINE;
}

static struct tile choose_band(const struct decoding *job, uint64_t row)
{
    const struct tensor *tensor = job->tensor;
    struct tile band = { row - row % SIDE, 0, 0, tensor->cols };

    /* A tile of several rows is finished before the one beside it is begun. */
    if (job->tile.rows > 1) {
        band.col = job->tile.col - job->tile.col % SIDE;
        band.cols = job->tile.col + job->tile.cols - band.col;
    }
    uint64_t end = MAX(job->panel->expected_end, band.row + FEWEST_ROWS);
    uint64_t room = MIN(BAND_BYTES / row_pitch(tensor, band.cols), MOST_ROWS);

    band.rows = MIN(MIN(round_up(end, SIDE), tensor->rows) - band.row, room - room % SIDE);
    return band;
}

/* Copies what the band needs of one stored row. */
static int copy_stretch(const struct decoding *job, enum tensor_part part,
                        const struct stored_tensor *stored, uint64_t stored_row, void *out)
{
    struct tile band = job->band->tile;
    uint64_t stride = stored->size / stored->shape.dims[0], bits = 8 * stride / job->tensor->rows;
    uint64_t begin = stored_row * stride + band.row * bits / 8, size = band.rows * bits / 8;

    if (stride >= FAR_APART)
        return input_read(stored->file, stored->offset + begin, out, size, job->err);
    const uint8_t *bytes = view_part(job, part, stored, begin, size);
    if (!bytes)
        return -1;
    for (size_t at = 0; at < size + CACHE_LINE; at += CACHE_LINE)
        __builtin_prefetch(bytes + SIDE * stride + at);
    memcpy(out, bytes, size);
    return 0;
}

/* Swaps the fields of `b` that `mask` selects with those `shift` bits higher in `a`. */
static inline void swap_fields(uint32_t *a, uint32_t *b, unsigned shift, uint32_t mask)
{
    uint32_t difference = ((*a >> shift) ^ *b) & mask;

    *a ^= difference << shift;
    *b ^= difference;
}

/* Each column of words is a square of nibbles. Swapping its off-diagonal halves, then quarters and
 * then eighths transposes it. */
static void transpose_nibbles(uint32_t (*words)[MOST_ROWS], size_t count)
{
    for (size_t col = 0; col < count; col++) {
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; i++)
            swap_fields(&words[i][col], &words[i + 4][col], 16, 0x0000ffff);
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; i++)
            swap_fields(&words[i + (i & 2)][col], &words[i + (i & 2) + 2][col], 8, 0x00ff00ff);
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; i++)
            swap_fields(&words[2 * i][col], &words[2 * i + 1][col], 4, 0x0f0f0f0f);
    }
}

void band_place_nibbles(uint8_t *out, size_t pitch, uint32_t (*words)[MOST_ROWS], size_t rows,
                        const uint8_t order[SIDE])
{
    size_t offsets[SIDE];

    for (size_t i = 0; i < SIDE; i++)
        offsets[i] = order[i] * pitch;
    transpose_nibbles(words, rows / SIDE);
    for (size_t row = 0; row < rows; row += SIDE)
#pragma GCC unroll 8
        for (size_t i = 0; i < SIDE; i++)
            memcpy(out + row * pitch + offsets[i], &words[i][row / SIDE], sizeof(uint32_t));
}

/* SIDE stored rows of GPTQ give each row a word each. */
static void place_gptq(uint8_t *out, size_t pitch, uint32_t (*words)[MOST_ROWS], size_t rows)
{
    for (size_t row = 0; row < rows; row++)
#pragma GCC unroll 8
        for (size_t i = 0; i < SIDE; i++)
            memcpy(out + row * pitch + i * sizeof(uint32_t), &words[i][row], sizeof(uint32_t));
}

static int load_codes(const struct decoding *job, uint8_t *out, size_t pitch)
{
    static const uint8_t awq_order[SIDE] = { 0, 2, 4, 6, 1, 3, 5, 7 };
    const struct tensor *tensor = job->tensor;
    struct tile band = job->band->tile;
    bool is_awq = tensor->packing->order == ORDER_AWQ;
    uint64_t cols_per_row = is_awq ? 1 : 32 / tensor->packing->bits;
    uint64_t end = divide_up(band.col + band.cols, cols_per_row);
    uint32_t words[SIDE][MOST_ROWS] = { 0 };

    for (uint64_t first = band.col / cols_per_row; first < end; first += SIDE) {
        for (size_t i = 0; i < SIDE && first + i < end; i++)
            if (copy_stretch(job, PART_DATA, tensor->data, first + i, words[i]))
                return -1;
        if (is_awq)
            band_place_nibbles(out, pitch, words, band.rows, awq_order);
        else
            place_gptq(out, pitch, words, band.rows);
        out += cols_per_row * tensor->packing->bits;
    }
    return 0;
}

/* Fills one group's place in each row; `pitch` counts floats. */
static int load_scales(const struct decoding *job, uint64_t group, float *out, size_t pitch)
{
    const struct tensor *tensor = job->tensor;
    struct tile band = job->band->tile;
    float stored[MOST_ROWS], scales[MOST_ROWS];

    if (copy_stretch(job, PART_SCALE, tensor->scale, group, stored))
        return -1;
    widen(job->kernels, tensor->scale->dtype, scales, stored, band.rows);
    for (size_t row = 0; row < band.rows; row++) {
        if (!isfinite(scales[row]))
            return scale_not_finite(tensor->scale, group * tensor->rows + band.row + row, job->err);
        out[row * pitch] = scales[row];
    }
    return 0;
}

static int load_zero_points(const struct decoding *job, uint64_t group, float *out, size_t pitch)
{
    const struct stored_tensor *stored = job->tensor->zero_point;
    struct packing packing = *job->tensor->packing;
    size_t rows = job->band->tile.rows;
    unsigned per_word = 32 / packing.bits;
    uint32_t words[MOST_ROWS];

    if (stored && copy_stretch(job, PART_ZERO_POINT, stored, group, words))
        return -1;
    for (size_t word = 0, row = 0; row < rows; word++)
        for (unsigned place = 0; place < per_word; place++, row++)
            out[row * pitch] = stored ? unpack_zero_point(&packing, words[word], place) : 0;
    return 0;
}

static int load_band(const struct decoding *job, uint64_t row)
{
    struct band *band = job->band;
    uint64_t groups = job->tensor->grid.cols;
    float *numbers = (float *)band->bytes;

    band->tensor = NULL;
    band->tile = choose_band(job, row);
    size_t pitch = row_pitch(job->tensor, band->tile.cols);

    for (uint64_t group = 0; group < groups; group++)
        if (load_scales(job, group, numbers + group, pitch / sizeof(float)) ||
            load_zero_points(job, group, numbers + groups + group, pitch / sizeof(float)))
            return -1;
    if (load_codes(job, (uint8_t *)(numbers + 2 * groups), pitch))
        return -1;
    band->tensor = job->tensor;
    return 0;
}

static bool holds_row(const struct decoding *job, uint64_t row)
{
    struct tile held = job->band->tile, wanted = job->tile;

    return job->band->tensor == job->tensor && row >= held.row && row < held.row + held.rows &&
           wanted.col >= held.col && wanted.col + wanted.cols <= held.col + held.cols;
}

int band_find_row(const struct decoding *job, uint64_t row, struct band_row *out)
{
    const struct band *band = job->band;
    uint64_t groups = job->tensor->grid.cols;

    if (!holds_row(job, row) && load_band(job, row))
        return -1;
    size_t offset = (row - band->tile.row) * row_pitch(job->tensor, band->tile.cols);
    const float *numbers = (const float *)(band->bytes + offset);

    *out = (struct band_row){ numbers, numbers + groups, (const uint8_t *)(numbers + 2 * groups) };
    return 0;
}
