/* Views. The base's codec decodes a strip of rows, which stays in the cache while it is thinned
 * and transposed. */
#include <fcntl.h>
#include <string.h>

#include "formats/view.h"
#include "src/source/codec.h"
#include "src/source/numbers.h"

/* A strip's rows are a cache line longer than what they hold, so that a column spreads over the
 * cache's sets. */
enum { STRIP_ROWS = 32, STRIP_ROW_BYTES = 2048, STRIP_PITCH = STRIP_ROW_BYTES + 64 };

/* Some of the base's elements, as a tile of the view takes them from one slab. */
struct selection {
    struct slice rows, cols;
};

/* Elements of `width` bytes. */
struct block {
    uint8_t *bytes;
    size_t rows, cols, pitch;
};

static uint64_t slice_end(struct slice slice)
{
    return slice.first + (slice.count - 1) * slice.step + 1;
}

static struct slice part_of(struct slice slice, uint64_t first, uint64_t count)
{
    return (struct slice){ slice.first + first * slice.step, MIN(count, slice.count - first),
                           slice.step };
}

/* For the rows of the tile that lie in its first slab. */
static struct selection selection_of(const struct view *view, struct tile tile)
{
    uint64_t slab = tile.row / view_slab_rows(view), row = tile.row % view_slab_rows(view);
    struct selection selection = { view->rows, view->cols };
    struct slice *down = view->is_transposed ? &selection.cols : &selection.rows;
    struct slice *across = view->is_transposed ? &selection.rows : &selection.cols;

    *down = part_of(*down, row, tile.rows);
    *across = part_of(*across, tile.col, tile.cols);
    selection.rows.first += slab * view->base_slab_rows;
    return selection;
}

static void locate(const struct tensor *tensor, struct tile tile, struct byte_range *ranges)
{
    const struct view *view = tensor->view;
    struct tile last_row = { tile.row + tile.rows - 1, tile.col, 1, tile.cols };
    uint64_t first = selection_of(view, tile).rows.first;
    uint64_t end = slice_end(selection_of(view, last_row).rows);

    codec_of(&view->base)
        ->locate(&view->base, (struct tile){ first, 0, end - first, view->base.cols }, ranges);
}

/* Transposes a square whose rows are one word each: it swaps the halves that are off the diagonal,
 * then the quarters within each half, and so on. */
static inline void transpose_square(uint8_t *out, size_t out_pitch, const uint8_t *in, size_t width)
{
    size_t side = sizeof(uint64_t) / width;
    uint64_t words[sizeof(uint64_t)];

    for (size_t i = 0; i < side; i++)
        memcpy(&words[i], in + i * STRIP_PITCH, sizeof *words);
#pragma GCC unroll 4
    for (size_t half = side / 2; half; half /= 2) {
        size_t bits = 8 * width * half;
        uint64_t low_halves = UINT64_MAX / ((UINT64_C(1) << bits) + 1);
#pragma GCC unroll 8
        for (size_t i = 0; i < side; i++) {
            if (i & half)
                continue;
            uint64_t difference = ((words[i] >> bits) ^ words[i + half]) & low_halves;
            words[i] ^= difference << bits;
            words[i + half] ^= difference;
        }
    }
    for (size_t i = 0; i < side; i++)
        memcpy(out + i * out_pitch, &words[i], sizeof *words);
}

static inline void transpose_strip(struct block out, const uint8_t *strip, size_t width)
{
    size_t side = sizeof(uint64_t) / width;
    size_t rows = out.rows - out.rows % side, cols = out.cols - out.cols % side;

    for (size_t row = 0; row < rows; row += side)
        for (size_t col = 0; col < cols; col += side)
            transpose_square(out.bytes + row * out.pitch + col * width, out.pitch,
                             strip + col * STRIP_PITCH + row * width, width);
    for (size_t row = cols < out.cols ? 0 : rows; row < out.rows; row++)
        for (size_t col = row < rows ? cols : 0; col < out.cols; col++)
            memcpy(out.bytes + row * out.pitch + col * width,
                   strip + col * STRIP_PITCH + row * width, width);
}

/* Inlined for each width, so that every memcpy() is one move. */
static inline __attribute__((always_inline)) void arrange(struct block out, uint8_t *strip,
                                                          struct selection part, bool transposes,
                                                          size_t width,
                                                          const struct kernels *kernels)
{
    for (size_t row = 0; part.cols.step > 1 && row < part.rows.count; row++) {
        uint8_t *bytes = strip + row * STRIP_PITCH;
        for (size_t col = 1; col < part.cols.count; col++)
            memcpy(bytes + col * width, bytes + col * part.cols.step * width, width);
    }
    if (transposes && width == sizeof(float) && (uintptr_t)out.bytes % width == 0)
        kernels->transpose((float *)out.bytes, out.pitch / width, (const float *)strip,
                           STRIP_PITCH / width, out.cols, out.rows);
    else if (transposes)
        transpose_strip(out, strip, width);
    for (size_t row = 0; !transposes && row < out.rows; row++)
        memcpy(out.bytes + row * out.pitch, strip + row * STRIP_PITCH, out.cols * width);
}

/* Decodes the selected rows, with all that lies between the selected columns. */
static int read_base(const struct decoding *job, struct selection part, uint8_t *out, size_t pitch,
                     size_t width)
{
    struct decoding base = *job;
    uint64_t rows = part.rows.step == 1 ? part.rows.count : 1;

    base.tensor = &job->tensor->view->base;
    base.stride = pitch / width;
    for (uint64_t row = 0; row < part.rows.count; row += rows) {
        base.tile = (struct tile){ part.rows.first + row * part.rows.step, part.cols.first, rows,
                                   slice_end(part.cols) - part.cols.first };
        base.out = out + row * pitch;
        if (codec_of(base.tensor)->read(&base))
            return -1;
    }
    return 0;
}

/* Mapping a page costs half as much as a short read, and a mapping takes in whole rows. */
static bool is_quicker_unmapped(const struct tensor *base, uint64_t reads_per_row)
{
    return base->storage == STORAGE_PLAIN && !base->data->file->seekable &&
           base->cols * dtype_bytes(base->data->dtype) >= reads_per_row * 8 * KIB;
}

static int read_unmapped(const struct decoding *job, struct selection part, uint8_t *strip)
{
    const struct tensor *base = &job->tensor->view->base;
    const struct stored_tensor *data = base->data;
    size_t width = dtype_bytes(data->dtype), count = slice_end(part.cols) - part.cols.first;
    uint8_t stored[STRIP_ROW_BYTES];

    for (uint64_t i = 0; i < part.rows.count; i++) {
        uint64_t first = (part.rows.first + i * part.rows.step) * base->cols + part.cols.first;
        void *out = strip + i * STRIP_PITCH;
        if (input_read(data->file, data->offset + first * width, job->unpacks ? out : stored,
                       count * width, job->err))
            return -1;
        if (!job->unpacks)
            widen(job->kernels, data->dtype, out, stored, count);
    }
    return 0;
}

static int read_strip(const struct decoding *job, struct selection part, struct block out,
                      size_t width, bool is_unmapped)
{
    _Alignas(64) uint8_t strip[STRIP_ROWS * STRIP_PITCH];
    bool transposes = job->tensor->view->is_transposed;

    if (is_unmapped ? read_unmapped(job, part, strip)
                    : read_base(job, part, strip, STRIP_PITCH, width))
        return -1;
    if (width == 1)
        arrange(out, strip, part, transposes, 1, job->kernels);
    else if (width == 2)
        arrange(out, strip, part, transposes, 2, job->kernels);
    else
        arrange(out, strip, part, transposes, 4, job->kernels);
    return 0;
}

static int read_selection(const struct decoding *job, struct selection all, uint8_t *out,
                          size_t width)
{
    bool transposes = job->tensor->view->is_transposed;
    size_t pitch = job->stride * width, most_cols = MAX(STRIP_ROW_BYTES / width / all.cols.step, 1);
    bool is_unmapped =
        is_quicker_unmapped(&job->tensor->view->base, divide_up(all.cols.count, most_cols));

    if (!transposes && all.cols.step == 1)
        return read_base(job, all, out, pitch, width);
    for (uint64_t row = 0; row < all.rows.count; row += STRIP_ROWS) {
        for (uint64_t col = 0; col < all.cols.count; col += most_cols) {
            struct selection part = { part_of(all.rows, row, STRIP_ROWS),
                                      part_of(all.cols, col, most_cols) };
            struct block block = { out + row * pitch + col * width, part.rows.count,
                                   part.cols.count, pitch };
            if (transposes)
                block = (struct block){ out + col * pitch + row * width, part.cols.count,
                                        part.rows.count, pitch };
            if (read_strip(job, part, block, width, is_unmapped))
                return -1;
        }
    }
    return 0;
}

static size_t element_bytes(const struct decoding *job)
{
    if (!job->unpacks)
        return sizeof(float);
    return job->tensor->scale ? 1 : dtype_bytes(job->tensor->data->dtype);
}

static int read_directly(const struct decoding *job)
{
    const struct view *view = job->tensor->view;
    size_t width = element_bytes(job);
    uint8_t *out = job->out;

    for (struct tile tile = job->tile; tile.rows;) {
        struct selection selection = selection_of(view, tile);
        uint64_t rows = view->is_transposed ? selection.cols.count : selection.rows.count;
        if (read_selection(job, selection, out, width))
            return -1;
        out += rows * job->stride * width;
        tile.row += rows;
        tile.rows -= rows;
    }
    return 0;
}

/* Makes the panel hold a row, and as many of the expected ones after it as fit. `fill` is a job
 * that writes whole rows to the panel. */
static int load_panel(struct decoding *fill, uint64_t row)
{
    struct panel *panel = fill->panel;
    uint64_t slab_rows = view_slab_rows(fill->tensor->view);
    uint64_t end = MIN(panel->expected_end, row - row % slab_rows + slab_rows);

    if (panel->tensor == fill->tensor && panel->unpacks == fill->unpacks && row >= panel->first &&
        row < panel->end)
        return 0;
    end = MIN(end, row + PANEL_BYTES / (fill->stride * element_bytes(fill)));
    fill->tile = (struct tile){ row, 0, MAX(end, row + 1) - row, fill->tensor->cols };
    panel->tensor = NULL;
    if (read_directly(fill))
        return -1;
    panel->tensor = fill->tensor;
    panel->unpacks = fill->unpacks;
    panel->first = row;
    panel->end = row + fill->tile.rows;
    return 0;
}

static int read_tile(const struct decoding *job)
{
    const struct tensor *tensor = job->tensor;
    struct decoding fill = *job;

    /* Plain values stay in their own dtype, so that more rows fit. The stride is an odd number of
     * cache lines or more, like a strip's. */
    fill.unpacks = job->unpacks || !tensor->scale;
    size_t width = element_bytes(&fill), pitch = round_up(tensor->cols * width, 128) + 64;
    if (!tensor->view->is_transposed || !job->panel->bytes || pitch > PANEL_BYTES)
        return read_directly(job);
    fill.out = job->panel->bytes;
    fill.stride = pitch / width;

    for (uint64_t i = 0; i < job->tile.rows; i++) {
        uint64_t row = job->tile.row + i;
        if (load_panel(&fill, row))
            return -1;
        const uint8_t *in =
            job->panel->bytes + (row - job->panel->first) * pitch + job->tile.col * width;
        void *out = (uint8_t *)job->out + i * job->stride * element_bytes(job);
        if (fill.unpacks == job->unpacks)
            memcpy(out, in, job->tile.cols * width);
        else
            widen(job->kernels, tensor->data->dtype, out, in, job->tile.cols);
    }
    return 0;
}

/* A row of a transposed view is a column of the base, with a scale for each block of its rows. */
static int read_grids(const struct decoding *job)
{
    const struct view *view = job->tensor->view;
    struct selection selection = selection_of(view, job->tile);
    struct decoding base = *job;

    base.tensor = &view->base;
    for (uint64_t row = 0; row < selection.rows.count; row += view->base.grid.block.rows) {
        base.tile = (struct tile){ selection.rows.first + row, selection.cols.first, 1,
                                   selection.cols.count };
        if (codec_of(base.tensor)->read_grids(&base))
            return -1;
        base.out = (struct affine *)base.out + 1;
    }
    return 0;
}

const struct codec view_codec = { locate, read_tile, read_grids };

const struct tensor *view_advice(const struct tensor *tensor, uint64_t *first, uint64_t *count,
                                 int advice)
{
    const struct view *view = tensor->view;
    uint64_t base_slab = view->base_slab_rows * view->base.cols;
    double ratio = (double)base_slab / (double)(view_slab_rows(view) * tensor->cols);
    uint64_t begin = (uint64_t)((double)*first * ratio);
    uint64_t end = (uint64_t)((double)(*first + *count) * ratio);

    if (advice == POSIX_FADV_WILLNEED) {
        begin = begin ? begin + base_slab : 0;
        end += base_slab;
    } else {
        begin -= MIN(begin, base_slab);
        end -= MIN(end, base_slab);
    }
    end = MIN(end, view->base.rows * view->base.cols);
    *first = MIN(begin, end);
    *count = end - *first;
    return &view->base;
}
