/* Fast orthogonal transforms, which spread each channel evenly over all of them.
 *
 * The width is blocks * 2^k, with `blocks` odd. Seeded signs come first, then a Hadamard transform
 * of each block, then a Hartley transform across the blocks: k + blocks additions a value. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "quant/matrix.h"

struct rotation {
    size_t width, blocks;
    const float *signs; /* for each channel; with the factor that keeps lengths */
    const float *waves; /* cos + sin of each multiple of a turn / blocks */
};

/* `storage` has 2 * width values, and must outlive the rotation. */
struct rotation rotation_make(size_t width, uint64_t seed, float *storage);

/* Rotates `lanes` vectors in place; x[i * lanes + l] is channel i of vector l. `scratch` is as
 * large as x. */
void rotation_apply(const struct rotation *rotation, float *x, size_t lanes, float *scratch);

/* Rotates each column of a matrix that has a row for each channel. `scratch` is twice as large. */
void rotate_columns(const struct rotation *rotation, struct matrix x, float *scratch);

/* Rotates each run of the rotation's width among `n` values. */
void rotate_runs(const struct rotation *rotation, float *x, size_t n, float *scratch);
