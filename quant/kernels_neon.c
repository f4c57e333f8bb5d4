/* Base ARMv8.0 only, as on Kunpeng 920. floats.h explains the bit manipulations. */
#include <arm_neon.h>

#include "quant/floats.h"
#include "quant/kernels.h"

static uint16x8_t load_u16(const void *in, size_t i)
{
    return vreinterpretq_u16_u8(vld1q_u8((const uint8_t *)in + 2 * i));
}

static void store_u16(void *out, size_t i, uint16x8_t codes)
{
    vst1q_u8((uint8_t *)out + 2 * i, vreinterpretq_u8_u16(codes));
}

/* Stores eight FP16 values times `scale`. */
static void store_scaled_halves(float *out, uint16x8_t codes, float scale)
{
    float16x8_t halves = vreinterpretq_f16_u16(codes);

    vst1q_f32(out, vmulq_n_f32(vcvt_f32_f16(vget_low_f16(halves)), scale));
    vst1q_f32(out + 4, vmulq_n_f32(vcvt_high_f32_f16(halves), scale));
}

static void from_e4m3_neon(float *out, const void *in, size_t n, float scale)
{
    float folded = scale * 256.0f; /* exact, unless it overflows */
    size_t i = 0;

    for (; isfinite(folded) && i + 8 <= n; i += 8) {
        uint16x8_t wide = vreinterpretq_u16_s16(vshll_n_s8(vld1_s8((const int8_t *)in + i), 7));
        uint16x8_t halves = vbicq_u16(wide, vdupq_n_u16(0x4000));
        uint16x8_t carry = vaddq_u16(halves, vdupq_n_u16(0x80));
        store_scaled_halves(out + i, vbslq_u16(vdupq_n_u16(0x4000), carry, halves), folded);
    }
    if (i < n)
        kernels_c.from_e4m3(out + i, (const uint8_t *)in + i, n - i, scale);
}

static void from_e5m2_neon(float *out, const void *in, size_t n, float scale)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8)
        store_scaled_halves(out + i, vshll_n_u8(vld1_u8((const uint8_t *)in + i), 8), scale);
    if (i < n)
        kernels_c.from_e5m2(out + i, (const uint8_t *)in + i, n - i, scale);
}

/* Flipping the top bit of a code takes 128 from it. Returns how many values it did. */
static size_t from_bytes(float *out, const uint8_t *in, size_t n, float scale, uint8_t flip)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        int16x8_t wide = vmovl_s8(vreinterpret_s8_u8(veor_u8(vld1_u8(in + i), vdup_n_u8(flip))));
        vst1q_f32(out + i, vmulq_n_f32(vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), scale));
        vst1q_f32(out + i + 4, vmulq_n_f32(vcvtq_f32_s32(vmovl_high_s16(wide)), scale));
    }
    return i;
}

static void from_i8_neon(float *out, const void *in, size_t n, float scale)
{
    size_t i = from_bytes(out, in, n, scale, 0);
    kernels_c.from_i8(out + i, (const uint8_t *)in + i, n - i, scale);
}

static void from_u8_neon(float *out, const void *in, size_t n, float scale)
{
    size_t i = from_bytes(out, in, n, scale, 0x80);
    kernels_c.from_u8(out + i, (const uint8_t *)in + i, n - i, scale);
}

static float32x4x2_t load_i8(const uint8_t *in)
{
    int16x8_t wide = vmovl_s8(vld1_s8((const int8_t *)in));

    return (float32x4x2_t){ { vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))),
                              vcvtq_f32_s32(vmovl_high_s16(wide)) } };
}

static float32x4x2_t load_e5m2(const uint8_t *in)
{
    float16x8_t halves = vreinterpretq_f16_u16(vshll_n_u8(vld1_u8(in), 8));

    return (float32x4x2_t){ { vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves) } };
}

/* Inlined, so that `load` is too. `rest` does what is left of a group after its last vector. */
static inline __attribute__((always_inline)) void
from_groups(float *out, const uint8_t *in, size_t n, struct scale_groups groups,
            float32x4x2_t (*load)(const uint8_t *), group_kernel *rest)
{
    for (size_t group = 0, i = 0; i < n; group++) {
        size_t end = n - i < groups.width ? n : i + groups.width;
        float32x4_t scale = vdupq_n_f32(groups.scales[group]);
        float32x4_t zero_point = vdupq_n_f32(groups.zero_points[group]);

        for (; i + 8 <= end; i += 8) {
            float32x4x2_t values = load(in + i);
            vst1q_f32(out + i, vmulq_f32(vsubq_f32(values.val[0], zero_point), scale));
            vst1q_f32(out + i + 4, vmulq_f32(vsubq_f32(values.val[1], zero_point), scale));
        }
        if (i < end)
            rest(out + i, in + i, end - i, groups_from(groups, group));
        i = end;
    }
}

static void from_i8_groups_neon(float *out, const void *in, size_t n, struct scale_groups groups)
{
    from_groups(out, in, n, groups, load_i8, kernels_c.from_i8_groups);
}

static void from_e5m2_groups_neon(float *out, const void *in, size_t n, struct scale_groups groups)
{
    from_groups(out, in, n, groups, load_e5m2, kernels_c.from_e5m2_groups);
}

static void from_indexed_i8_neon(float *out, const void *in, size_t n, const void *index,
                                 const struct affine *grids, size_t count)
{
    const uint8_t *codes = in, *indices = index;
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        float32x4x2_t values = load_i8(codes + i);
        for (size_t half = 0; half < 2; half++) {
            float32x4_t scale = vdupq_n_f32(0), zero_point = scale;
            for (size_t lane = 0; lane < 4; lane++) {
                size_t group = group_at(index, i + 4 * half + lane, count);
                scale[lane] = grids[group].scale;
                zero_point[lane] = grids[group].zero_point;
            }
            vst1q_f32(out + i + 4 * half,
                      vmulq_f32(vsubq_f32(values.val[half], zero_point), scale));
        }
    }
    kernels_c.from_indexed_i8(out + i, codes + i, n - i, indices + 4 * i, grids, count);
}

static void transpose_square(float *out, size_t out_stride, const float *in, size_t in_stride)
{
    float32x4x2_t even = vzipq_f32(vld1q_f32(in), vld1q_f32(in + 2 * in_stride));
    float32x4x2_t odd = vzipq_f32(vld1q_f32(in + in_stride), vld1q_f32(in + 3 * in_stride));

    for (size_t i = 0; i < 2; i++) {
        float32x4x2_t cols = vzipq_f32(even.val[i], odd.val[i]);
        vst1q_f32(out + 2 * i * out_stride, cols.val[0]);
        vst1q_f32(out + (2 * i + 1) * out_stride, cols.val[1]);
    }
}

static void transpose_neon(float *out, size_t out_stride, const float *in, size_t in_stride,
                           size_t rows, size_t cols)
{
    size_t whole_rows = rows - rows % 4, whole_cols = cols - cols % 4;

    for (size_t col = 0; col < whole_cols; col += 4) {
        fetch_rows_ahead(out + col * out_stride, out_stride, rows);
        for (size_t row = 0; row < whole_rows; row += 4)
            transpose_square(out + col * out_stride + row, out_stride, in + row * in_stride + col,
                             in_stride);
    }
    kernels_c.transpose(out + whole_rows, out_stride, in + whole_rows * in_stride, in_stride,
                        rows - whole_rows, whole_cols);
    kernels_c.transpose(out + whole_cols * out_stride, out_stride, in + whole_cols, in_stride, rows,
                        cols - whole_cols);
}

static void look_up_nibbles_neon(uint8_t *out, const void *in, size_t n, const uint8_t table[16])
{
    uint8x16_t entries = vld1q_u8(table);
    size_t i = 0;

    for (; i + 32 <= n; i += 32) {
        uint8x16_t pairs = vld1q_u8((const uint8_t *)in + i / 2);
        uint8x16x2_t found = { { vqtbl1q_u8(entries, vandq_u8(pairs, vdupq_n_u8(15))),
                                 vqtbl1q_u8(entries, vshrq_n_u8(pairs, 4)) } };
        vst2q_u8(out + i, found);
    }
    if (i < n)
        kernels_c.look_up_nibbles(out + i, (const uint8_t *)in + i / 2, n - i, table);
}

static float32x4_t clamped_quotient(const float *in, float scale, float limit)
{
    float32x4_t quotient = vdivq_f32(vld1q_f32(in), vdupq_n_f32(scale));
    return vmaxq_f32(vminq_f32(quotient, vdupq_n_f32(limit)), vdupq_n_f32(-limit));
}

static uint16x8_t low_halves(uint32x4_t first, uint32x4_t second)
{
    return vmovn_high_u32(vmovn_u32(first), second);
}

static uint32x4_t round_off(uint32x4_t bits, int count)
{
    int32x4_t right = vdupq_n_s32(-count);
    uint32x4_t odd = vandq_u32(vshlq_u32(bits, right), vdupq_n_u32(1));
    uint32x4_t bias = vaddq_u32(odd, vdupq_n_u32((1u << (count - 1)) - 1));
    return vshlq_u32(vaddq_u32(bits, bias), right);
}

static uint32x4_t e4m3_codes(const float *in, float scale)
{
    float32x4_t value = clamped_quotient(in, scale, E4M3_LARGEST);
    float32x4_t magnitude = vabsq_f32(value);
    uint32x4_t rebiased = vsubq_u32(vreinterpretq_u32_f32(magnitude), vdupq_n_u32((127 - 7) << 23));
    uint32x4_t subnormal = vcvtnq_u32_f32(vmulq_n_f32(magnitude, 0x1p9f));
    uint32x4_t is_small = vcltq_f32(magnitude, vdupq_n_f32(E4M3_LEAST_NORMAL));
    uint32x4_t code = vbslq_u32(is_small, subnormal, round_off(rebiased, 20));
    return vsliq_n_u32(code, vshrq_n_u32(vreinterpretq_u32_f32(value), 31), 7);
}

static void to_e4m3_neon(uint8_t *out, const float *in, size_t n, float scale)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8)
        vst1_u8(out + i,
                vmovn_u16(low_halves(e4m3_codes(in + i, scale), e4m3_codes(in + i + 4, scale))));
    kernels_c.to_e4m3(out + i, in + i, n - i, scale);
}

static uint32x4_t i8_codes(const float *in, float scale)
{
    return vreinterpretq_u32_s32(vcvtnq_s32_f32(clamped_quotient(in, scale, 127)));
}

static void to_i8_neon(uint8_t *out, const float *in, size_t n, float scale)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        uint16x8_t codes = low_halves(i8_codes(in + i, scale), i8_codes(in + i + 4, scale));
        vst1_u8(out + i, vmovn_u16(codes));
    }
    kernels_c.to_i8(out + i, in + i, n - i, scale);
}

static float32x4_t within_int4(float32x4_t value)
{
    return vmaxq_f32(vminq_f32(value, vdupq_n_f32(7)), vdupq_n_f32(-8));
}

static uint32x4_t i4_codes(const float *in, float scale)
{
    float32x4_t quotient = vdivq_f32(vld1q_f32(in), vdupq_n_f32(scale));
    return vreinterpretq_u32_s32(vcvtnq_s32_f32(within_int4(quotient)));
}

static void to_i4_neon(uint8_t *out, const float *in, size_t n, float scale)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        uint16x8_t codes = low_halves(i4_codes(in + i, scale), i4_codes(in + i + 4, scale));
        vst1_u8(out + i, vmovn_u16(codes));
    }
    if (i < n)
        kernels_c.to_i4(out + i, in + i, n - i, scale);
}

static float32x4x2_t add_int4_error(float32x4x2_t sum, const float *in, const float *importance,
                                    size_t i, float32x4x2_t inverses)
{
    for (size_t half = 0; half < 2; half++) {
        float32x4_t exact = vmulq_n_f32(inverses.val[half], in[i]);
        float32x4_t error = vsubq_f32(exact, vrndnq_f32(within_int4(exact)));
        float32x4_t cost = vmulq_f32(error, error);
        if (importance)
            cost = vmulq_n_f32(cost, importance[i]);
        sum.val[half] = vaddq_f32(sum.val[half], cost);
    }
    return sum;
}

/* Each lane tries one scale. */
static void int4_errors_neon(float errors[TRIED_SCALES], const float *in, const float *importance,
                             size_t n, const float inverses[TRIED_SCALES])
{
    float32x4x2_t tried = { { vld1q_f32(inverses), vld1q_f32(inverses + 4) } };
    float32x4x2_t even = { { vdupq_n_f32(0), vdupq_n_f32(0) } }, odd = even;
    size_t i = 0;

    for (; i + 2 <= n; i += 2) {
        even = add_int4_error(even, in, importance, i, tried);
        odd = add_int4_error(odd, in, importance, i + 1, tried);
    }
    if (i < n)
        even = add_int4_error(even, in, importance, i, tried);
    for (size_t half = 0; half < 2; half++)
        vst1q_f32(errors + 4 * half, vaddq_f32(even.val[half], odd.val[half]));
}

static void from_bf16_neon(float *out, const void *in, size_t n)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        uint16x8_t codes = load_u16(in, i);
        vst1q_f32(out + i, vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(codes), 16)));
        vst1q_f32(out + i + 4, vreinterpretq_f32_u32(vshll_high_n_u16(codes, 16)));
    }
    kernels_c.from_bf16(out + i, (const uint8_t *)in + 2 * i, n - i);
}

static void from_f16_neon(float *out, const void *in, size_t n)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8)
        store_scaled_halves(out + i, load_u16(in, i), 1.0f);
    kernels_c.from_f16(out + i, (const uint8_t *)in + 2 * i, n - i);
}

/* Loads with every NaN replaced by the one that narrows to BF16_NAN and F16_NAN. */
static float32x4_t load_with_plain_nan(const float *in)
{
    float32x4_t value = vld1q_f32(in);
    float32x4_t nan = vreinterpretq_f32_u32(vdupq_n_u32(BF16_NAN << 16));
    return vbslq_f32(vceqq_f32(value, value), value, nan);
}

static void to_bf16_neon(void *out, const float *in, size_t n)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        uint32x4_t low = round_off(vreinterpretq_u32_f32(load_with_plain_nan(in + i)), 16);
        uint32x4_t high = round_off(vreinterpretq_u32_f32(load_with_plain_nan(in + i + 4)), 16);
        store_u16(out, i, low_halves(low, high));
    }
    kernels_c.to_bf16((uint8_t *)out + 2 * i, in + i, n - i);
}

static void to_f16_neon(void *out, const float *in, size_t n)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        float16x4_t low = vcvt_f16_f32(load_with_plain_nan(in + i));
        float16x8_t both = vcvt_high_f16_f32(low, load_with_plain_nan(in + i + 4));
        store_u16(out, i, vreinterpretq_u16_f16(both));
    }
    kernels_c.to_f16((uint8_t *)out + 2 * i, in + i, n - i);
}

static float max_magnitude_neon(const float *in, size_t n)
{
    uint32x4_t most[2] = { vdupq_n_u32(0), vdupq_n_u32(0) };
    size_t i = 0;

    for (; i + 8 <= n; i += 8)
        for (size_t j = 0; j < 2; j++)
            most[j] =
                vmaxq_u32(most[j], vreinterpretq_u32_f32(vabsq_f32(vld1q_f32(in + i + 4 * j))));
    float candidates[] = { f32_from_bits(vmaxvq_u32(vmaxq_u32(most[0], most[1]))),
                           kernels_c.max_magnitude(in + i, n - i) };
    return kernels_c.max_magnitude(candidates, 2);
}

const struct kernels kernels_neon = {
    .from_e4m3 = from_e4m3_neon,
    .from_e5m2 = from_e5m2_neon,
    .from_i8 = from_i8_neon,
    .from_u8 = from_u8_neon,
    .to_e4m3 = to_e4m3_neon,
    .to_i8 = to_i8_neon,
    .to_i4 = to_i4_neon,
    .int4_errors = int4_errors_neon,
    .from_bf16 = from_bf16_neon,
    .from_f16 = from_f16_neon,
    .to_bf16 = to_bf16_neon,
    .to_f16 = to_f16_neon,
    .from_i8_groups = from_i8_groups_neon,
    .from_e5m2_groups = from_e5m2_groups_neon,
    .from_indexed_i8 = from_indexed_i8_neon,
    .transpose = transpose_neon,
    .look_up_nibbles = look_up_nibbles_neon,
    .max_magnitude = max_magnitude_neon,
};
