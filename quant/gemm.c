#include "quant/gemm.h"

#include "base/memory.h"
#include "quant/floats.h"

/* A block of the right operand stays in the L2 cache while the strips pass through L1. */
enum { BLOCK_COLS = 384, BLOCK_ROWS = 8 * STRIP_ROWS };

/* ---- Choosing ---- */

struct gemm gemm_for(enum precision precision)
{
    const struct gemm_kernel *kernel = &gemm_c;

#if defined(__x86_64__)
    if (precision == PRECISION_BF16 && __builtin_cpu_supports("avx512bf16"))
        kernel = &gemm_avx512_bf16;
    else if (__builtin_cpu_supports("avx512f"))
        kernel = &gemm_avx512;
    else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        kernel = &gemm_avx2;
#elif defined(__aarch64__)
    kernel = &gemm_neon;
#endif
    return (struct gemm){ kernel, precision };
}

/* Intel's processors have the instruction too, but only AMD's were measured to gain by it. */
enum precision fastest_precision(void)
{
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16"))
        return PRECISION_BF16;
#endif
    return PRECISION_F32;
}

/* ---- Packing ---- */

size_t packed_depth(struct gemm gemm, size_t values)
{
    size_t per_line = values_per_word(gemm) * LINE_WORDS;

    return divide_up(values, per_line) * LINE_WORDS;
}

/* A copy in `room` that is filled up with zeros, and rounded if the kernel does not do that. */
static struct matrix filled_up(struct matrix part, struct matrix room, bool rounds)
{
    memset(room.values, 0, room.rows * room.cols * sizeof(float));
    for (size_t i = 0; i < part.rows; i++)
        memcpy(row_of(room, i), row_of(part, i), part.cols * sizeof(float));
    for (size_t i = 0; rounds && i < room.rows * room.cols; i++)
        room.values[i] = bf16_to_f32(f32_to_bf16(room.values[i]));
    return room;
}

/* How an operand is cut into parts, each of which becomes a few lines. */
struct packing {
    const struct gemm_kernel *kernel;
    size_t height;      /* of a strip or a panel */
    size_t rows, cols;  /* that are read for a part */
    bool is_depth_down; /* the rows of the matrix follow each other in depth */
    bool transposes;
};

static inline void pack_part(const struct packing *packing, float *out, const float *part,
                             size_t stride)
{
    const struct gemm_kernel *kernel = packing->kernel;
    _Alignas(64) float narrowed[LINE_WORDS * LINE_WORDS];

    if (kernel->narrow_run) {
        (packing->is_depth_down ? kernel->narrow_pairs : kernel->narrow_run)(
            packing->transposes ? narrowed : out, part, stride, packing->rows);
        if (packing->transposes)
            kernel->transpose(out, narrowed, LINE_WORDS, packing->height);
    } else if (packing->transposes) {
        kernel->transpose(out, part, stride, packing->height);
    } else {
        for (size_t i = 0; i < packing->rows; i++)
            memcpy(out + i * LINE_WORDS, part + i * stride, LINE_WORDS * sizeof(float));
    }
}

/* Goes along the rows of the matrix, as it lies in memory. */
static void pack(struct gemm gemm, struct packed out, size_t first_value, struct operand operand,
                 bool is_left)
{
    struct matrix x = operand.matrix;
    size_t height = is_left ? STRIP_ROWS : PANEL_COLS, deep = values_per_word(gemm) * LINE_WORDS;
    bool is_down = is_left == operand.is_transposed;
    bool rounds = gemm.precision == PRECISION_BF16 && !gemm.kernel->narrow_run;
    struct packing packing = {
        gemm.kernel,       height, is_down ? deep : height, is_down ? LINE_WORDS : deep, is_down,
        is_left == is_down
    };
    size_t in_depth = height * LINE_WORDS, in_height = height * out.depth;
    float *start = out.words + first_value / deep * in_depth;
    _Alignas(64) float room[DEPTH_STEP * LINE_WORDS];

    for (size_t row = 0; row < x.rows; row += packing.rows) {
        struct matrix rows = rows_from(x, row, packing.rows);
        float *to = start + row / packing.rows * (is_down ? in_depth : in_height);

        for (size_t col = 0; col < x.cols; col += is_down ? height : deep) {
            struct matrix part = cols_from(rows, col, packing.cols);
            if (rounds || part.rows < packing.rows || part.cols < packing.cols)
                part = filled_up(part, matrix_of(room, packing.rows, packing.cols), rounds);
            pack_part(&packing, to, part.values, part.stride);
            to += is_down ? in_height : in_depth;
        }
    }
}

void pack_left(struct gemm gemm, struct packed out, size_t first_value, struct operand left)
{
    pack(gemm, out, first_value, left, true);
}

void pack_right(struct gemm gemm, struct packed out, size_t first_value, struct operand right)
{
    pack(gemm, out, first_value, right, false);
}

/* ---- Multiplying ---- */

/* The kernel fills a whole tile, so a part of one goes through a buffer. */
static void multiply_edge(const struct gemm_kernel *kernel, struct gemm_tile tile,
                          struct matrix out)
{
    _Alignas(64) float room[STRIP_ROWS * TILE_COLS];
    struct matrix whole = filled_up(rows_of(out, 0, tile.is_kept ? out.rows : 0),
                                    matrix_of(room, STRIP_ROWS, TILE_COLS), false);

    tile.out = room;
    tile.stride = TILE_COLS;
    kernel->multiply(&tile);
    for (size_t i = 0; i < out.rows; i++)
        memcpy(row_of(out, i), row_of(whole, i), out.cols * sizeof(float));
}

/* `tile` has the strip, and the first panel. */
static void multiply_strip(const struct gemm_kernel *kernel, struct gemm_tile tile,
                           struct matrix out, size_t panel_size, const float *next_strip)
{
    size_t tiles = divide_up(out.cols, TILE_COLS);
    size_t lines_ahead = next_strip ? tile.depth * STRIP_ROWS / LINE_WORDS / tiles : 0;

    for (size_t col = 0; col < out.cols; col += TILE_COLS) {
        struct matrix part = cols_from(out, col, TILE_COLS);

        for (size_t i = 0; i < part.rows; i++) {
            __builtin_prefetch(row_of(part, i), 1);
            __builtin_prefetch(row_of(part, i) + PANEL_COLS, 1);
        }
        for (size_t i = 0; i < lines_ahead; i++, next_strip += LINE_WORDS)
            __builtin_prefetch(next_strip, 0, 2);
        tile.out = part.values;
        tile.panels[1] = tile.panels[0] + (part.cols > PANEL_COLS ? panel_size : 0);
        if (part.rows == STRIP_ROWS && part.cols == TILE_COLS)
            kernel->multiply(&tile);
        else
            multiply_edge(kernel, tile, part);
        tile.panels[0] = tile.panels[1] + panel_size;
    }
}

void multiply_packed(struct gemm gemm, struct matrix out, enum gemm_update update,
                     struct packed left, struct packed right)
{
    for (size_t col = 0; col < out.cols; col += BLOCK_COLS)
        for (size_t at = 0; at < right.depth; at += BLOCK_DEPTH)
            for (size_t row = 0; row < out.rows; row += STRIP_ROWS) {
                struct gemm_tile tile = {
                    .strip = packed_from(left, row).words + at * STRIP_ROWS,
                    .panels = { packed_from(right, col).words + at * PANEL_COLS },
                    .depth = MIN(right.depth - at, BLOCK_DEPTH),
                    .stride = out.stride,
                    .factor = update == GEMM_SUBTRACT ? -1 : 1,
                    .is_kept = at || update != GEMM_SET,
                };
                bool is_last = row + STRIP_ROWS >= out.rows;
                multiply_strip(gemm.kernel, tile,
                               cols_from(rows_from(out, row, STRIP_ROWS), col, BLOCK_COLS),
                               PANEL_COLS * right.depth,
                               is_last ? NULL : tile.strip + STRIP_ROWS * left.depth);
            }
}

static struct operand part_of(struct operand x, size_t row, size_t rows, size_t col, size_t cols)
{
    if (x.is_transposed)
        return transposed(cols_from(rows_from(x.matrix, col, cols), row, rows));
    return as_is(cols_from(rows_from(x.matrix, row, rows), col, cols));
}

void gemm_multiply(struct gemm gemm, struct matrix out, enum gemm_update update,
                   struct operand left, struct operand right)
{
    _Alignas(64) float strips[BLOCK_ROWS * BLOCK_DEPTH], panels[BLOCK_COLS * BLOCK_DEPTH];
    size_t depth = left.is_transposed ? left.matrix.rows : left.matrix.cols;
    size_t step = values_per_word(gemm) * BLOCK_DEPTH;

    for (size_t at = 0; at < depth; at += step) {
        size_t words = packed_depth(gemm, MIN(depth - at, step));
        struct packed some_rows = { strips, words }, some_cols = { panels, words };

        for (size_t col = 0; col < out.cols; col += BLOCK_COLS) {
            pack_right(gemm, some_cols, 0, part_of(right, at, step, col, BLOCK_COLS));
            for (size_t row = 0; row < out.rows; row += BLOCK_ROWS) {
                pack_left(gemm, some_rows, 0, part_of(left, row, BLOCK_ROWS, at, step));
                multiply_packed(gemm, cols_from(rows_from(out, row, BLOCK_ROWS), col, BLOCK_COLS),
                                at && update == GEMM_SET ? GEMM_ADD : update, some_rows, some_cols);
            }
        }
    }
}

void multiply(struct matrix out, struct matrix a, struct matrix b, bool adds)
{
    gemm_multiply(gemm_for(PRECISION_F32), out, adds ? GEMM_ADD : GEMM_SET, as_is(a), as_is(b));
}

void multiply_transposed(struct matrix out, struct matrix a, struct matrix b, bool adds)
{
    gemm_multiply(gemm_for(PRECISION_F32), out, adds ? GEMM_ADD : GEMM_SET, as_is(a),
                  transposed(b));
}

/* Each band of rows ends with a square on the diagonal, whose upper half is put back. */
void gemm_multiply_lower(struct gemm gemm, struct matrix out, enum gemm_update update,
                         struct operand left)
{
    _Alignas(64) float room[BLOCK_ROWS * BLOCK_ROWS];
    struct operand right = { left.matrix, !left.is_transposed };

    for (size_t row = 0; row < out.rows; row += BLOCK_ROWS) {
        struct operand some_rows = part_of(left, row, BLOCK_ROWS, 0, SIZE_MAX);
        struct matrix band = rows_from(out, row, BLOCK_ROWS),
                      square = cols_of(band, row, band.rows);
        struct matrix upper = filled_up(square, matrix_of(room, band.rows, band.rows), false);

        gemm_multiply(gemm, cols_of(band, 0, row + band.rows), update, some_rows,
                      part_of(right, 0, SIZE_MAX, 0, row + band.rows));
        for (size_t i = 1; i < band.rows; i++)
            memcpy(row_of(square, i - 1) + i, row_of(upper, i - 1) + i,
                   (band.rows - i) * sizeof(float));
    }
}

void transpose(struct matrix out, struct matrix a)
{
    const struct gemm_kernel *kernel = gemm_for(PRECISION_F32).kernel;
    _Alignas(64) float lines[LINE_WORDS * LINE_WORDS];

    for (size_t row = 0; row < a.rows; row += LINE_WORDS)
        for (size_t col = 0; col < a.cols; col += LINE_WORDS) {
            struct matrix square = cols_from(rows_from(a, row, LINE_WORDS), col, LINE_WORDS);
            if (square.rows == LINE_WORDS && square.cols == LINE_WORDS) {
                kernel->transpose(lines, square.values, a.stride, LINE_WORDS);
                for (size_t j = 0; j < LINE_WORDS; j++)
                    memcpy(row_of(out, col + j) + row, lines + j * LINE_WORDS,
                           sizeof lines / LINE_WORDS);
            } else {
                kernels_c.transpose(row_of(out, col) + row, out.stride, square.values, a.stride,
                                    square.rows, square.cols);
            }
        }
}
