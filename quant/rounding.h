/* Simulated quantization: values are replaced by what their codes would stand for. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct range {
    float low, high;
};

/* value = (code - zero_point) * scale */
struct affine {
    float scale, zero_point;
};

/* The range of x * factors, widened to hold 0. `factors` may be NULL. */
struct range range_of(const float *x, const float *factors, size_t n);

static inline float range_magnitude(struct range range)
{
    return -range.low > range.high ? -range.low : range.high;
}

/* The INT8 grids that just cover a range. */
struct affine symmetric_grid(struct range range);
struct affine asymmetric_grid(struct range range);

/* In place. */
void round_to_int8(float *x, size_t n, struct affine grid);
void round_to_e4m3(float *x, size_t n, float scale);

int32_t sum_of_codes(const int8_t *codes, size_t n);
