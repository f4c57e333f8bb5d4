#include "quant/rounding.h"

#include <float.h>

#include "quant/floats.h"
#include "quant/scales.h"
#include "quant/vectorize.h"

VECTORIZED struct range range_of(const float *x, const float *factors, size_t n)
{
    float low = 0, high = 0;

    if (factors) {
#pragma omp simd reduction(min : low) reduction(max : high)
        for (size_t i = 0; i < n; i++) {
            low = smaller(x[i] * factors[i], low);
            high = larger(x[i] * factors[i], high);
        }
    } else {
#pragma omp simd reduction(min : low) reduction(max : high)
        for (size_t i = 0; i < n; i++) {
            low = smaller(x[i], low);
            high = larger(x[i], high);
        }
    }
    return (struct range){ low, high };
}

struct affine symmetric_grid(struct range range)
{
    return (struct affine){ fmaxf(range_magnitude(range) / INT8_LARGEST, FLT_MIN), 0 };
}

struct affine asymmetric_grid(struct range range)
{
    float scale = fmaxf((range.high - range.low) / 255, FLT_MIN);
    return (struct affine){ scale, zero_point_for(range.low, scale) };
}

VECTORIZED void round_to_int8(float *x, size_t n, struct affine grid)
{
    float low = -128 - grid.zero_point, high = 127 - grid.zero_point;

    /* The operands are in the order that lets a NaN through. */
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        x[i] = round_to_even(larger(low, smaller(high, x[i] / grid.scale))) * grid.scale;
}

void round_to_e4m3(float *x, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        if (!isnan(x[i]))
            x[i] = scale * e4m3_to_f32(f32_to_e4m3(
                               larger(-E4M3_LARGEST, smaller(E4M3_LARGEST, x[i] / scale))));
}

VECTORIZED int32_t sum_of_codes(const int8_t *codes, size_t n)
{
    int32_t sum = 0;

    for (size_t i = 0; i < n; i++)
        sum += codes[i];
    return sum;
}
