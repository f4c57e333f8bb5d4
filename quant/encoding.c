#include "quant/encoding.h"

#include <assert.h>
#include <float.h>

#include "quant/floats.h"
#include "quant/int4.h"
#include "quant/vectorize.h"

const struct code_traits code_traits[CODE_COUNT] = {
    [CODE_INT8] = { 8, true, 127, -127 },
    [CODE_E4M3] = { 8, false, E4M3_LARGEST, -E4M3_LARGEST },
    [CODE_INT4] = { 4, true, 7, -8 },
};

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

/* Any scale suits a row of zeros; this one is normal in both dtypes. */
#define SCALE_OF_ZEROS 0x1p-14f

/* The nearest value of the dtype, or with `steps` = 1 the one after that. */
static float rounded(float value, enum precision precision, int steps)
{
    if (precision == PRECISION_F32)
        return value;
    if (precision == PRECISION_F16)
        return f16_to_f32((uint16_t)(f32_to_f16(value) + steps));
    return bf16_to_f32((uint16_t)(f32_to_bf16(value) + steps));
}

float nearest_scale(float scale, enum precision precision)
{
    return rounded(scale, precision, 0);
}

float symmetric_scale(float max_magnitude, float largest, enum precision precision)
{
    if (max_magnitude == 0 && precision != PRECISION_F32)
        return SCALE_OF_ZEROS;
    float exact = fmaxf(max_magnitude / largest, FLT_MIN); /* devices flush smaller ones to zero */
    float scale = rounded(exact, precision, 0);

    /* A normal scale is at most 2^-8 too small, which clips by under half an INT8 step. FP16's
     * subnormals are coarser, and rounding one of them down could clip by any amount. */
    return scale * (1 + 0x1p-8f) < exact ? rounded(exact, precision, 1) : scale;
}

struct affine grid_for(const struct encoding *encoding, struct range range,
                       enum precision precision)
{
    float largest = code_traits[encoding->code].largest;

    if (!encoding->has_zero)
        return (struct affine){ symmetric_scale(range_magnitude(range), largest, precision), 0 };
    /* All the codes are used, and the lowest, -largest - 1, stands for range.low. */
    float steps = 2 * largest + 1;
    float scale = symmetric_scale(range.high - range.low, steps, precision);
    return (struct affine){ scale, fminf(rintf(-range.low / scale), steps) - (largest + 1) };
}

/* Normal values then have codes with a standard deviation of 4, and so an entropy of about 4 bits.
 * Outliers keep the rest of INT8's range. */
#define SPARSE_MEAN_CODE 3.2

static float sparse_scale(const float *x, size_t n, float max_magnitude, enum precision precision)
{
    double sum = 0;

    for (size_t i = 0; i < n; i++)
        sum += fabsf(x[i]);
    float usual = (float)(sum / (double)n / SPARSE_MEAN_CODE);
    return symmetric_scale(fmaxf(usual, max_magnitude / INT8_MAX), 1, precision);
}

static size_t group_at_column(const struct encoding *encoding, size_t col, size_t width)
{
    size_t group = group_width(encoding, width);

    return width - col < group ? width - col : group;
}

void find_row_scales(const struct kernels *kernels, const struct encoding *encoding, float *scales,
                     const float *row, const float *importance, size_t width, float max_magnitude,
                     enum precision precision)
{
    if (encoding->code == CODE_INT4) {
        for (size_t col = 0; col < width; col += group_width(encoding, width))
            *scales++ = search_int4_scale(kernels, row + col, importance ? importance + col : NULL,
                                          group_at_column(encoding, col, width));
        return;
    }
    assert(!encoding->block.cols);
    *scales = encoding->is_sparse
                  ? sparse_scale(row, width, max_magnitude, precision)
                  : symmetric_scale(max_magnitude, code_traits[encoding->code].largest, precision);
}

void encode_values(const struct kernels *kernels, enum code code, uint8_t *codes, const float *x,
                   size_t n, float scale)
{
    quantize_kernel *const of_code[CODE_COUNT] = {
        [CODE_INT8] = kernels->to_i8, [CODE_E4M3] = kernels->to_e4m3, [CODE_INT4] = kernels->to_i4
    };

    assert(of_code[code]);
    of_code[code](codes, x, n, scale);
}

void encode_row(const struct kernels *kernels, const struct encoding *encoding, uint8_t *codes,
                const float *row, size_t width, const float *scales)
{
    for (size_t col = 0; col < width; col += group_width(encoding, width))
        encode_values(kernels, encoding->code, codes + col, row + col,
                      group_at_column(encoding, col, width), *scales++);
}

/* The operands are in the order that lets a NaN through. */
static inline float clamped(float value, float low, float high)
{
    return larger(low, smaller(high, value));
}

VECTORIZED static void round_to_integers(float *x, size_t n, float scale, float low, float high)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        x[i] = round_to_even(clamped(x[i] / scale, low, high)) * scale;
}

static void round_to_e4m3(float *x, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        if (!isnan(x[i]))
            x[i] = scale *
                   e4m3_to_f32(f32_to_e4m3(clamped(x[i] / scale, -E4M3_LARGEST, E4M3_LARGEST)));
}

void round_to_grid(enum code code, float *x, size_t n, struct affine grid)
{
    float largest = code_traits[code].largest;

    if (code == CODE_E4M3) {
        round_to_e4m3(x, n, grid.scale);
        return;
    }
    assert(code_traits[code].is_integer);
    round_to_integers(x, n, grid.scale, -largest - 1 - grid.zero_point, largest - grid.zero_point);
}

VECTORIZED void round_to_codes(enum code code, float *x, const float *scales, size_t n)
{
    float lowest = code_traits[code].lowest, largest = code_traits[code].largest;

#pragma omp simd
    for (size_t i = 0; i < n; i++)
        x[i] = round_to_even(clamped(x[i] / scales[i], lowest, largest));
}

VECTORIZED int32_t sum_of_codes(const int8_t *codes, size_t n)
{
    int32_t sum = 0;

#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < n; i++)
        sum += codes[i];
    return sum;
}
