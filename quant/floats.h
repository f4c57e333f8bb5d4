/* Scalar conversions between number formats. Narrowing rounds to nearest, ties to even.
 *
 *          sign  exponent  fraction  bias  largest
 *   BF16    1       8         7      127   3.39e38
 *   FP16    1       5        10       15   65504
 *   E5M2    1       5         2       15   57344     the top byte of an FP16
 *   E4M3    1       4         3        7   448       no infinity; 7F and FF are NaN
 *   E8M0    -       8         -      127   2^127     no zero; FF is NaN
 */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define F32_MAGNITUDE 0x7fffffffu
#define F32_INFINITY 0x7f800000u
#define BF16_NAN 0x7fc0u
#define F16_NAN 0x7e00u
#define F16_OVERFLOW 65520.0f /* the least magnitude that rounds to infinity */
#define E4M3_LARGEST 448.0f
#define E4M3_LEAST_NORMAL 0x1p-6f

static inline uint32_t f32_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float f32_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Drops the low `count` bits: adding just under a half, plus the last kept bit, breaks ties. */
static inline uint32_t round_off_bits(uint32_t bits, int count)
{
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static inline float bf16_to_f32(uint16_t code)
{
    return f32_from_bits((uint32_t)code << 16);
}

static inline uint16_t f32_to_bf16(float value)
{
    return isnan(value) ? BF16_NAN : (uint16_t)round_off_bits(f32_bits(value), 16);
}

static inline float f16_to_f32(uint16_t code)
{
    uint32_t sign = (uint32_t)(code & 0x8000) << 16, magnitude = code & 0x7fff;

    if (magnitude < 0x0400)
        return f32_from_bits(sign | f32_bits((float)magnitude * 0x1p-24f));
    if (magnitude < 0x7c00)
        return f32_from_bits(sign | ((magnitude << 13) + ((127 - 15) << 23)));
    /* Hardware sets a NaN's quiet bit. */
    return f32_from_bits(sign | F32_INFINITY | magnitude << 13 | (magnitude > 0x7c00) << 22);
}

static inline uint16_t f32_to_f16(float value)
{
    uint16_t sign = f32_bits(value) >> 16 & 0x8000;
    float magnitude = fabsf(value);

    if (isnan(value))
        return F16_NAN;
    if (magnitude >= F16_OVERFLOW)
        return sign | 0x7c00;
    if (magnitude < 0x1p-14f)
        return sign | (uint16_t)rintf(magnitude * 0x1p24f);
    return sign | (uint16_t)round_off_bits(f32_bits(magnitude) - ((127 - 15) << 23), 13);
}

static inline float e5m2_to_f32(uint8_t code)
{
    return f16_to_f32((uint16_t)(code << 8));
}

/* With its fields moved to FP16's places, an E4M3 reads 2^(7 - 15) times its value. Adding one to
 * the code carries into FP16's top exponent bit for NaN alone, which makes it a NaN there too. */
static inline float e4m3_to_f32(uint8_t code)
{
    uint16_t half = (uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7);
    return f16_to_f32(half | ((half + 0x80) & 0x4000)) * 256.0f;
}

/* `value` is at most E4M3_LARGEST in magnitude. */
static inline uint8_t f32_to_e4m3(float value)
{
    uint8_t sign = f32_bits(value) >> 24 & 0x80;
    float magnitude = fabsf(value);

    if (magnitude < E4M3_LEAST_NORMAL)
        return sign | (uint8_t)rintf(magnitude * 0x1p9f);
    return sign | (uint8_t)round_off_bits(f32_bits(magnitude) - ((127 - 7) << 23), 20);
}

static inline float e8m0_to_f32(uint8_t code)
{
    return code == 0xff ? NAN : code == 0 ? 0x1p-127f : f32_from_bits((uint32_t)code << 23);
}
