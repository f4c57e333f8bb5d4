#include "quant/rotation.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "quant/layer_math.h"
#include "quant/vectorize.h"

struct rotation rotation_make(size_t width, uint64_t seed, float *storage)
{
    float *signs = storage, *waves = storage + width, factor = (float)(1 / sqrt((double)width));
    size_t blocks = width;

    while (blocks % 2 == 0)
        blocks /= 2;
    for (uint64_t i = 0; i < width; i++)
        signs[i] = XXH3_64bits_withSeed(&i, sizeof i, seed) & 1 ? -factor : factor;
    for (size_t i = 0; i < blocks; i++) {
        double angle = 2 * M_PI * (double)i / (double)blocks;
        waves[i] = (float)(cos(angle) + sin(angle));
    }
    return (struct rotation){ width, blocks, signs, waves };
}

static inline void add_and_subtract(float *x, size_t n, size_t half)
{
    for (float *a = x; a < x + n; a += 2 * half) {
        for (size_t i = 0; i < half; i++) {
            float sum = a[i] + a[half + i];
            a[half + i] = a[i] - a[half + i];
            a[i] = sum;
        }
    }
}

/* With constant distances, the first steps become shuffles of whole vectors. */
VECTORIZED static void hadamard(float *x, size_t n, size_t lanes, size_t block)
{
    size_t half = lanes;

    if (lanes == 1 && block >= 16) {
        add_and_subtract(x, n, 1);
        add_and_subtract(x, n, 2);
        add_and_subtract(x, n, 4);
        add_and_subtract(x, n, 8);
        half = 16;
    }
    for (; half < block; half *= 2)
        add_and_subtract(x, n, half);
}

void rotation_apply(const struct rotation *rotation, float *x, size_t lanes, float *scratch)
{
    size_t n = rotation->width * lanes, blocks = rotation->blocks, block = n / blocks;

    if (lanes == 1)
        multiply_each(scratch, x, rotation->signs, n);
    for (size_t i = 0; i < rotation->width && lanes > 1; i++)
        for (size_t at = i * lanes; at < (i + 1) * lanes; at++)
            scratch[at] = x[at] * rotation->signs[i];
    hadamard(scratch, n, lanes, block);
    memset(x, 0, n * sizeof *x);
    for (size_t to = 0; to < blocks; to++)
        for (size_t from = 0; from < blocks; from++)
            add_scaled(x + to * block, scratch + from * block, block,
                       rotation->waves[to * from % blocks]);
}

void rotate_columns(const struct rotation *rotation, struct matrix x, float *scratch)
{
    for (size_t i = 0; i < x.rows; i++)
        memcpy(scratch + i * x.cols, row_of(x, i), x.cols * sizeof(float));
    rotation_apply(rotation, scratch, x.cols, scratch + x.rows * x.cols);
    for (size_t i = 0; i < x.rows; i++)
        memcpy(row_of(x, i), scratch + i * x.cols, x.cols * sizeof(float));
}

void rotate_runs(const struct rotation *rotation, float *x, size_t n, float *scratch)
{
    for (size_t at = 0; at < n; at += rotation->width)
        rotation_apply(rotation, x + at, 1, scratch);
}
