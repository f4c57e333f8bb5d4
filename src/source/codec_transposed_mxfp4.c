/* The whole transpose of MXFP4 stacks, as gpt-oss's experts are converted. The codes are transposed
 * before they are decoded, which moves an eighth of the bytes that the view codec would.
 *
 * A block of GROUP rows has a scale for each column. The band has those of all its blocks, and
 * then its rows of codes. */
#include <math.h>
#include <string.h>

#include "formats/view.h"
#include "quant/floats.h"
#include "quant/layer_math.h"
#include "src/source/band.h"
#include "src/source/numbers.h"

enum { GROUP = 32, MAX_RUN = 4096 };

/* Both are an odd number of cache lines, so that a column spreads over the cache's sets. */
static size_t scale_bytes(uint64_t cols)
{
    return round_up(cols * sizeof(float), (uint64_t)2 * CACHE_LINE) + CACHE_LINE;
}

static size_t row_pitch(uint64_t cols)
{
    return round_up(divide_up(cols, 2), (uint64_t)2 * CACHE_LINE) + CACHE_LINE;
}

static size_t block_bytes(uint64_t cols)
{
    return scale_bytes(cols) + GROUP * row_pitch(cols);
}

bool is_transposed_mxfp4(const struct tensor *tensor)
{
    const struct view *view = tensor->view;

    return tensor->packing && view && view->is_transposed &&
           tensor->packing->reading == READ_E2M1 && view->base.grid.block.cols == GROUP &&
           view->base.cols % GROUP == 0 && view->cols.count == view->base.cols &&
           view->rows.count == view->base_slab_rows && block_bytes(tensor->cols) <= BAND_BYTES;
}

/* Takes what the band needs of the stored row that is its column `col`. */
static int load_column(const struct decoding *job, uint64_t col, uint32_t *words)
{
    const struct tensor *base = &job->tensor->view->base;
    struct tile band = job->band->tile;
    uint64_t first = (band.row / base->cols * band.cols + col) * base->cols + band.row % base->cols;
    const uint8_t *codes = view_part(job, PART_DATA, base->data, first / 2, band.rows / 2);
    const uint8_t *exponents =
        codes ? view_numbers(job, PART_SCALE, base->scale, first / GROUP, band.rows / GROUP) : NULL;
    uint8_t *out = job->band->bytes + col * sizeof(float);
    size_t pitch = scale_bytes(band.cols);

    if (!exponents)
        return -1;
    for (size_t at = 0; at < band.rows / 2 + CACHE_LINE; at += CACHE_LINE)
        __builtin_prefetch(codes + BAND_SIDE * base->cols / 2 + at);
    memcpy(words, codes, band.rows / 2);
    for (size_t block = 0; block < band.rows / GROUP; block++) {
        float scale = e8m0_to_f32(exponents[block]);
        if (isnan(scale))
            return scale_not_finite(base->scale, first / GROUP + block, job->err);
        memcpy(out + block * pitch, &scale, sizeof scale);
    }
    return 0;
}

/* From the block with that row on, as far as rows are expected and the slab and the room last. */
static struct tile choose_band(const struct decoding *job, uint64_t row)
{
    uint64_t cols = job->tensor->cols, slab_rows = job->tensor->view->base.cols;
    uint64_t first = row - row % GROUP, slab_end = row - row % slab_rows + slab_rows;
    uint64_t end = MIN(round_up(MAX(job->panel->expected_end, row + 1), GROUP), slab_end);
    uint64_t room = MIN(BAND_BYTES / block_bytes(cols) * GROUP, BAND_MOST_ROWS);

    return (struct tile){ first, 0, MIN(end - first, room), cols };
}

static int load_band(const struct decoding *job, uint64_t row)
{
    static const uint8_t in_order[BAND_SIDE] = { 0, 1, 2, 3, 4, 5, 6, 7 };
    struct band *band = job->band;
    uint64_t cols = job->tensor->cols;
    uint32_t words[BAND_SIDE][BAND_MOST_ROWS] = { 0 };

    band->tensor = NULL;
    band->tile = choose_band(job, row);
    uint8_t *codes = band->bytes + band->tile.rows / GROUP * scale_bytes(cols);

    for (uint64_t col = 0; col < cols; col += BAND_SIDE) {
        for (size_t i = 0; i < BAND_SIDE && col + i < cols; i++)
            if (load_column(job, col + i, words[i]))
                return -1;
        band_place_nibbles(codes + col / 2, row_pitch(cols), words, band->tile.rows, in_order);
    }
    band->tensor = job->tensor;
    return 0;
}

/* `row` counts from the band's first. */
static void decode_row(const struct decoding *job, uint64_t row, float *out)
{
    const struct band *band = job->band;
    uint64_t cols = band->tile.cols, end = job->tile.col + job->tile.cols;
    const float *scales = (const float *)(band->bytes + row / GROUP * scale_bytes(cols));
    const uint8_t *nibbles =
        band->bytes + band->tile.rows / GROUP * scale_bytes(cols) + row * row_pitch(cols);
    uint8_t codes[MAX_RUN + 1]; /* a run may start in the middle of a byte */

    for (uint64_t col = job->tile.col; col < end; col += MAX_RUN, out += MAX_RUN) {
        size_t count = MIN(end - col, MAX_RUN);
        job->kernels->look_up_nibbles(codes, nibbles + col / 2, col % 2 + count,
                                      nibble_values[READ_E2M1]);
        job->kernels->from_e5m2(out, codes + col % 2, count, 1);
        multiply_each(out, out, scales + col, count);
    }
}

static int read_tile(const struct decoding *job)
{
    const struct band *band = job->band;

    for (uint64_t i = 0; i < job->tile.rows; i++) {
        uint64_t row = job->tile.row + i;
        bool is_held = band->tensor == job->tensor && row >= band->tile.row &&
                       row < band->tile.row + band->tile.rows;
        if (!is_held && load_band(job, row))
            return -1;
        decode_row(job, row - band->tile.row, (float *)job->out + i * job->stride);
    }
    return 0;
}

static void locate(const struct tensor *tensor, struct tile tile, struct byte_range *ranges)
{
    view_codec.locate(tensor, tile, ranges);
}

const struct codec transposed_mxfp4_codec = { locate, .read = read_tile };
