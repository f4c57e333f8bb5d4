/* How numbers become codes: value = (code - zero point) * scale. Writing, GPTQ, the smoothing
 * search and `eval` all round by this file. How codes are packed is up to the output format. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "quant/kernels.h"

enum code { CODE_FLOAT /* not encoded */, CODE_INT8, CODE_E4M3, CODE_INT4, CODE_COUNT };

/* How many rows and columns share a scale; in an encoding, 0 stands for all. */
struct scale_block {
    uint64_t rows, cols;
};

struct encoding {
    enum code code;
    struct scale_block block;
    bool has_zero;
    bool is_sparse; /* most values take a few small codes, so that the codes compress */
};

struct code_traits {
    unsigned bits;
    bool is_integer;
    float largest, lowest; /* of the codes that a symmetric encoding uses */
};

extern const struct code_traits code_traits[CODE_COUNT];

struct range {
    float low, high;
};

/* Loaders cast scales to the model's dtype. A scale is therefore rounded to that dtype before
 * any code is computed from it, so that they multiply by exactly what we divided by. */
enum precision { PRECISION_BF16, PRECISION_F16, PRECISION_F32 };

/* The columns that share a scale, in a row of `width`. */
static inline size_t group_width(const struct encoding *encoding, size_t width)
{
    return encoding->block.cols && encoding->block.cols < width ? encoding->block.cols : width;
}

/* The scales of such a row. */
static inline size_t group_count(const struct encoding *encoding, size_t width)
{
    return encoding->block.cols ? (width + encoding->block.cols - 1) / encoding->block.cols : 1;
}

/* The range of x * factors, widened to hold 0. `factors` may be NULL. */
struct range range_of(const float *x, const float *factors, size_t n);

static inline float range_magnitude(struct range range)
{
    return -range.low > range.high ? -range.low : range.high;
}

/* The value of the dtype that is nearest to `scale`. */
float nearest_scale(float scale, enum precision precision);

/* A finite, positive scale that takes `max_magnitude` to the code `largest`. For FP16, the
 * quotient of the two must be in range. */
float symmetric_scale(float max_magnitude, float largest, enum precision precision);

/* The grid that just covers a range that holds 0. */
struct affine grid_for(const struct encoding *encoding, struct range range,
                       enum precision precision);

/* Sets a scale for each group of a row of finite weights, whose largest magnitude is given. For
 * INT4, `importance` weighs the error of each column, unless it is NULL. */
void find_row_scales(const struct kernels *kernels, const struct encoding *encoding, float *scales,
                     const float *row, const float *importance, size_t width, float max_magnitude,
                     enum precision precision);

/* Gives finite values their nearest symmetric codes, a byte each; integers in two's complement. */
void encode_values(const struct kernels *kernels, enum code code, uint8_t *codes, const float *x,
                   size_t n, float scale);

/* The same for a row, with a scale for each of its groups. */
void encode_row(const struct kernels *kernels, const struct encoding *encoding, uint8_t *codes,
                const float *row, size_t width, const float *scales);

/* Replaces values by what their codes would stand for. NaN stays. */
void round_to_grid(enum code code, float *x, size_t n, struct affine grid);

/* For GPTQ: replaces each of `x` by the integer code nearest to x / its own scale. */
void round_to_codes(enum code code, float *x, const float *scales, size_t n);

int32_t sum_of_codes(const int8_t *codes, size_t n);
