/* Cholesky's factorization, in tiles of one size for any number of threads. */
#pragma once

#include <stdbool.h>

#include "quant/matrix.h"

/* Replaces the lower triangle of a by L of a = L L^T, and leaves the upper one alone. Returns false
 * unless a is positive definite. */
bool cholesky(struct matrix a, unsigned threads);

/* Item n of a loop over the tiles of a lower triangle, row by row. */
struct triangle_place {
    size_t row, col;
};

struct triangle_place triangle_place_of(size_t item);

static inline size_t triangle_size(size_t side)
{
    return side * (side + 1) / 2;
}
