/* A new kernel needs an adapter and a row here. The check fails until it has them. */
#include <math.h>

#include "tests/kernels/check.h"

#define ADAPTER(member, call)                                                                     \
    static void call_##member(const struct kernels *kernels, void *out, const void *in, size_t n, \
                              float scale)                                                        \
    {                                                                                             \
        (void)scale;                                                                              \
        (call);                                                                                   \
    }
#define SCALED(member) ADAPTER(member, kernels->member(out, in, n, scale))
#define UNSCALED(member) ADAPTER(member, kernels->member(out, in, n))
#define REDUCTION(member) ADAPTER(member, *(float *)out = kernels->member(in, n))

SCALED(from_e4m3)
SCALED(from_e5m2)
SCALED(from_i8)
SCALED(from_u8)
SCALED(to_e4m3)
SCALED(to_i8)
SCALED(to_i4)
UNSCALED(from_bf16)
UNSCALED(from_f16)
UNSCALED(to_bf16)
UNSCALED(to_f16)
REDUCTION(max_magnitude)

static float product(float value, float scale)
{
    return value * scale;
}

static float offset_product(float value, float scale)
{
    return (value - 128) * scale;
}

static float e4m3_quotient(float value, float scale)
{
    return fmaxf(fminf(value / scale, 448), -448);
}

static float int8_quotient(float value, float scale)
{
    return fmaxf(fminf(value / scale, 127), -127);
}

static float int4_quotient(float value, float scale)
{
    return fmaxf(fminf(value / scale, 7), -8);
}

static float larger_magnitude(float value, float most)
{
    return isnan(value) || isnan(most) ? NAN : fmaxf(fabsf(value), most);
}

#define KERNEL(member) #member, call_##member

const struct kernel all_kernels[] = {
    { KERNEL(from_e4m3), E4M3, F32, product, .is_scaled = true },
    { KERNEL(from_e5m2), E5M2, F32, product, .is_scaled = true },
    { KERNEL(from_i8), I8, F32, product, .is_scaled = true },
    { KERNEL(from_u8), U8, F32, offset_product, .is_scaled = true },
    { KERNEL(to_e4m3), F32, E4M3, e4m3_quotient, .is_scaled = true, .needs_finite = true },
    { KERNEL(to_i8), F32, I8, int8_quotient, .is_scaled = true, .needs_finite = true },
    { KERNEL(to_i4), F32, I8, int4_quotient, .is_scaled = true, .needs_finite = true },
    { KERNEL(from_bf16), BF16, F32, .meaning = product },
    { KERNEL(from_f16), F16, F32, .meaning = product },
    { KERNEL(to_bf16), F32, BF16, .meaning = product },
    { KERNEL(to_f16), F32, F16, .meaning = product },
    { KERNEL(max_magnitude), F32, F32, larger_magnitude, .is_reduction = true },
};

const size_t kernel_count = COUNT_OF(all_kernels);
