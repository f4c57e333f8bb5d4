#include "tests/support/numbers.h"

#include <math.h>
#include <stdbool.h>

static const struct {
    const char *name;
    size_t bytes;
    int fraction_bits, bias;
    uint64_t past_largest; /* the code of infinity, or in E4M3 of NaN */
} formats[DTYPE_COUNT] = {
    [BF16] = { "BF16", 2, 7, 127, 0x7f80 }, [F16] = { "F16", 2, 10, 15, 0x7c00 },
    [E4M3] = { "F8_E4M3", 1, 3, 7, 0x7f },  [E5M2] = { "F8_E5M2", 1, 2, 15, 0x7c },
    [F32] = { .name = "F32", .bytes = 4 },  [E8M0] = { .name = "F8_E8M0", .bytes = 1 },
    [I8] = { .name = "I8", .bytes = 1 },    [U8] = { .name = "U8", .bytes = 1 },
    [I32] = { .name = "I32", .bytes = 4 },  [I64] = { .name = "I64", .bytes = 8 },
};

const char *dtype_name(enum dtype dtype)
{
    return formats[dtype].name;
}

size_t dtype_bytes(enum dtype dtype)
{
    return formats[dtype].bytes;
}

static uint64_t sign_bit(enum dtype dtype)
{
    return dtype_bytes(dtype) == 1 ? 0x80 : 0x8000;
}

/* Every finite magnitude in order, and then the one that would follow, which decides overflow. */
static const double *magnitudes(enum dtype dtype)
{
    static double tables[DTYPE_COUNT][0x8000];
    int bits = formats[dtype].fraction_bits, bias = formats[dtype].bias;
    double *table = tables[dtype];

    if (table[1] != 0)
        return table;
    for (int code = 0; code <= (int)formats[dtype].past_largest; code++) {
        int exponent = code >> bits;
        double fraction = ldexp(code % (1 << bits), -bits);
        table[code] = exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
    }
    return table;
}

static double decode_small_float(enum dtype dtype, uint64_t code)
{
    uint64_t rest = code & ~sign_bit(dtype), past = formats[dtype].past_largest;

    if (rest > past || (rest == past && dtype == E4M3))
        return NAN;
    double magnitude = rest == past ? INFINITY : magnitudes(dtype)[rest];
    return code == rest ? magnitude : -magnitude;
}

static uint64_t encode_small_float(enum dtype dtype, double value)
{
    const double *table = magnitudes(dtype);
    uint64_t low = 0, past = formats[dtype].past_largest;
    double magnitude = fabs(value);

    if (isnan(value))
        return past | 1U << (formats[dtype].fraction_bits - 1);
    for (uint64_t left = past; left > 1; left -= left / 2)
        low += table[low + left / 2] <= magnitude ? left / 2 : 0;
    double middle = (table[low] + table[low + 1]) / 2;
    bool goes_up = magnitude > middle || (magnitude == middle && low % 2);
    return (low + goes_up) | (signbit(value) ? sign_bit(dtype) : 0);
}

union single {
    uint32_t code;
    float value;
};

double decode(enum dtype dtype, uint64_t code)
{
    switch (dtype) {
    case F32:
        return (union single){ .code = (uint32_t)code }.value;
    case E8M0:
        return code == 0xff ? NAN : ldexp(1, (int)code - 127);
    case I8:
        return (int8_t)code;
    case I32:
        return (int32_t)code;
    case U8:
    case I64:
        return (double)(int64_t)code;
    default:
        return decode_small_float(dtype, code);
    }
}

uint64_t encode(enum dtype dtype, double value)
{
    if (dtype == F32)
        return (union single){ .value = (float)value }.code;
    if (dtype == E8M0)
        return ilogb(value) + 127;
    if (formats[dtype].fraction_bits)
        return encode_small_float(dtype, value);
    uint64_t code = llrint(value);
    return load_code(dtype, &code, 0);
}

uint64_t load_code(enum dtype dtype, const void *array, size_t i)
{
    const uint8_t *bytes = (const uint8_t *)array + i * dtype_bytes(dtype);
    uint64_t code = 0;

    for (size_t k = 0; k < dtype_bytes(dtype); k++)
        code |= (uint64_t)bytes[k] << 8 * k;
    return code;
}

void store_code(enum dtype dtype, void *array, size_t i, uint64_t code)
{
    uint8_t *bytes = (uint8_t *)array + i * dtype_bytes(dtype);

    for (size_t k = 0; k < dtype_bytes(dtype); k++)
        bytes[k] = (uint8_t)(code >> 8 * k);
}

uint64_t random_bits(uint64_t *state)
{
    uint64_t bits = *state += 0x9e3779b97f4a7c15;

    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

size_t random_below(uint64_t *state, size_t limit)
{
    return random_bits(state) % limit;
}

double random_between(uint64_t *state, double low, double high)
{
    return low + (high - low) * 0x1p-53 * (double)(random_bits(state) >> 11);
}
