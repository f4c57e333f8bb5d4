/* The loop of every kernel. The file that includes this defines `vector`, and on it broadcast() and
 * multiply_add(); and how many ROWS and VECTORS of sums fit in the registers. */

enum { LANES = sizeof(vector) / sizeof(float), LINES_AHEAD = 16 };

static inline vector load(const float *from)
{
    vector values;

    memcpy(&values, from, sizeof values);
    return values;
}

static inline void multiply_part(const struct gemm_tile *tile, size_t row, size_t col)
{
    const float *strip = tile->strip + row * LINE_WORDS, *panels[VECTORS];
    float *out = tile->out + row * tile->stride + col;
    vector sums[ROWS][VECTORS];

#pragma GCC unroll 16
    for (size_t j = 0; j < VECTORS; j++) {
        size_t at = col + j * LANES;
        panels[j] = tile->panels[at / PANEL_COLS] + at % PANEL_COLS;
#pragma GCC unroll 16
        for (size_t i = 0; i < ROWS; i++)
            sums[i][j] = (vector){ 0 };
    }
    for (size_t line = 0; line < tile->depth; line += LINE_WORDS) {
#pragma GCC unroll 4
        for (size_t k = 0; k < LINE_WORDS; k++) {
#pragma GCC unroll 16
            for (size_t j = 0; j < VECTORS; j += LINE_WORDS / LANES)
                __builtin_prefetch(panels[j] + (line + k + LINES_AHEAD) * PANEL_COLS);
#pragma GCC unroll 16
            for (size_t i = 0; i < ROWS; i++) {
                vector left = broadcast(strip + line * STRIP_ROWS + i * LINE_WORDS + k);
#pragma GCC unroll 16
                for (size_t j = 0; j < VECTORS; j++)
                    sums[i][j] =
                        multiply_add(sums[i][j], left, load(panels[j] + (line + k) * PANEL_COLS));
            }
        }
    }
    struct gemm_tile own = *tile; /* which the stores cannot change */
#pragma GCC unroll 16
    for (size_t i = 0; i < ROWS; i++)
#pragma GCC unroll 16
        for (size_t j = 0; j < VECTORS; j++) {
            float *to = out + i * own.stride + j * LANES;
            vector sum = sums[i][j] * own.factor;
            if (own.is_kept)
                sum += load(to);
            memcpy(to, &sum, sizeof sum);
        }
}

static void multiply_tile(const struct gemm_tile *tile)
{
    for (size_t col = 0; col < TILE_COLS; col += (size_t)VECTORS * LANES)
        for (size_t row = 0; row < STRIP_ROWS; row += ROWS)
            multiply_part(tile, row, col);
}
