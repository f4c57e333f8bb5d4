#include "quant/cholesky.h"

#include <math.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "quant/gemm.h"
#include "quant/layer_math.h"

enum { TILE = 384, BAND_ROWS = 96, NARROW = 32 };

/* A step has factored `corner`. `below` are the columns under that, and `rest` is beside them. */
struct step {
    struct matrix corner, below, rest;
};

struct triangle_place triangle_place_of(size_t item)
{
    size_t row = 0;

    while (triangle_size(row + 1) <= item)
        row++;
    return (struct triangle_place){ row, item - triangle_size(row) };
}

static struct step step_at(struct matrix a, size_t first, size_t most)
{
    size_t side = MIN(a.rows - first, most), end = first + side;
    struct matrix later = rows_of(a, end, a.rows - end);

    return (struct step){ cols_of(rows_of(a, first, side), first, side),
                          cols_of(later, first, side), cols_of(later, end, later.rows) };
}

/* a = a L^-T, for at most BAND_ROWS by NARROW. Transposed, a column is one vector. */
static void divide_narrow(struct matrix a, struct matrix lower)
{
    _Alignas(64) float room[NARROW * BAND_ROWS];
    struct matrix columns = { room, a.cols, a.rows, BAND_ROWS };

    transpose(columns, a);
    for (size_t j = 0; j < a.cols; j++) {
        for (size_t k = 0; k < j; k++)
            add_scaled(row_of(columns, j), row_of(columns, k), a.rows, -row_of(lower, j)[k]);
        scale_all(row_of(columns, j), a.rows, 1 / row_of(lower, j)[j]);
    }
    transpose(a, columns);
}

/* below = below corner^-T, for one band of its rows. */
static void divide_band(void *context, size_t item)
{
    const struct step *step = context;
    struct matrix band = rows_from(step->below, item * BAND_ROWS, BAND_ROWS);

    for (size_t first = 0; first < band.cols; first += NARROW) {
        struct matrix part = cols_from(band, first, NARROW);
        struct matrix lower = rows_of(step->corner, first, part.cols);

        gemm_multiply(gemm_for(PRECISION_F32), part, GEMM_SUBTRACT, as_is(cols_of(band, 0, first)),
                      transposed(cols_of(lower, 0, first)));
        divide_narrow(part, cols_of(lower, first, part.cols));
    }
}

/* rest -= below below^T, for one tile. */
static void update_tile(void *context, size_t item)
{
    const struct step *step = context;
    struct triangle_place at = triangle_place_of(item);
    struct matrix left = rows_from(step->below, at.row * TILE, TILE);
    struct matrix out = cols_from(rows_from(step->rest, at.row * TILE, TILE), at.col * TILE, TILE);

    if (at.row == at.col)
        gemm_multiply_lower(gemm_for(PRECISION_F32), out, GEMM_SUBTRACT, as_is(left));
    else
        gemm_multiply(gemm_for(PRECISION_F32), out, GEMM_SUBTRACT, as_is(left),
                      transposed(rows_from(step->below, at.col * TILE, TILE)));
}

static void finish_step(struct step *step, unsigned threads)
{
    parallel_for(threads, divide_up(step->below.rows, BAND_ROWS), divide_band, step);
    parallel_for(threads, triangle_size(divide_up(step->rest.rows, TILE)), update_tile, step);
}

static bool factor_narrow(struct matrix a)
{
    for (size_t i = 0; i < a.rows; i++)
        for (size_t j = 0; j <= i; j++) {
            float rest = row_of(a, i)[j];
            for (size_t k = 0; k < j; k++)
                rest -= row_of(a, i)[k] * row_of(a, j)[k];
            if (j == i && !(rest > 0))
                return false;
            row_of(a, i)[j] = j == i ? sqrtf(rest) : rest / row_of(a, j)[j];
        }
    return true;
}

static bool factor_tile(struct matrix a)
{
    for (size_t first = 0; first < a.rows; first += NARROW) {
        struct step step = step_at(a, first, NARROW);
        if (!factor_narrow(step.corner))
            return false;
        finish_step(&step, 1);
    }
    return true;
}

bool cholesky(struct matrix a, unsigned threads)
{
    for (size_t first = 0; first < a.rows; first += TILE) {
        struct step step = step_at(a, first, TILE);
        if (!factor_tile(step.corner))
            return false;
        finish_step(&step, threads);
    }
    return true;
}
