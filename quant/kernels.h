/* The inner loops. Plain C defines each; the SIMD versions give the same bits.
 * All take any length, stay inside their buffers, and need no alignment of untyped pointers. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { CPU_AVX2 = 1 << 0 /* with F16C */, CPU_NEON = 1 << 1, CPU_AVX512 = 1 << 2 };

/* out[i] = value(in[i]) * scale, in one F32 product. */
typedef void dequantize_kernel(float *out, const void *in, size_t n, float scale);

/* out[i] = the code nearest to in[i] / scale, clamped. The inputs are finite. */
typedef void quantize_kernel(uint8_t *out, const float *in, size_t n, float scale);

struct affine {
    float scale, zero_point;
};

/* Each `width` values share a scale and a zero point. The last group may be short. */
struct scale_groups {
    size_t width;
    const float *scales, *zero_points;
};

/* out[i] = (value(in[i]) - zero point) * scale */
typedef void group_kernel(float *out, const void *in, size_t n, struct scale_groups groups);

enum { TRIED_SCALES = 8 };

/* errors[k] = the sum of (t - the INT4 code nearest to t)^2 * importance[i], for t = in[i] *
 * inverses[k]. The even and the odd i are each summed in order, and then added. The inputs are
 * finite. If `importance` is NULL, it is 1. */
typedef void error_kernel(float errors[TRIED_SCALES], const float *in, const float *importance,
                          size_t n, const float inverses[TRIED_SCALES]);

typedef void widen_kernel(float *out, const void *in, size_t n);
typedef void narrow_kernel(void *out, const float *in, size_t n);

struct kernels {
    dequantize_kernel *from_e4m3, *from_e5m2, *from_i8;
    dequantize_kernel *from_u8;       /* codes that are 128 above their value */
    quantize_kernel *to_e4m3, *to_i8; /* the second from -127 to 127 */
    quantize_kernel *to_i4;           /* from -8 to 7, a byte each */
    error_kernel *int4_errors;
    widen_kernel *from_bf16, *from_f16;
    narrow_kernel *to_bf16, *to_f16;
    group_kernel *from_i8_groups, *from_e5m2_groups;

    /* Value i takes the grid that I32 number i of `index` gives. One that is not below `count`
     * stands for the last. */
    void (*from_indexed_i8)(float *out, const void *in, size_t n, const void *index,
                            const struct affine *grids, size_t count);

    /* Of 32-bit elements: out[col][row] = in[row][col]. Strides count elements. */
    void (*transpose)(float *out, size_t out_stride, const float *in, size_t in_stride, size_t rows,
                      size_t cols);

    /* out[i] = table[nibble i], of `n` nibbles. A byte's low nibble comes first. */
    void (*look_up_nibbles)(uint8_t *out, const void *in, size_t n, const uint8_t table[16]);

    /* The largest magnitude; not finite if any value is not. */
    float (*max_magnitude)(const float *in, size_t n);
};

/* For SIMD versions that read a file's pages: the hardware's own prefetching stops at the end of
 * each page. A prefetch cannot fault, so it may pass the end of the buffer. */
static inline void fetch_ahead(const void *in, size_t byte)
{
    __builtin_prefetch((const char *)in + byte + 2048);
}

/* For a transposition that writes four rows at a time, each far from the last. */
static inline void fetch_rows_ahead(float *out, size_t stride, size_t width)
{
    enum { ROWS_AHEAD = 8, LINE = 16 };

    for (size_t row = ROWS_AHEAD; row < ROWS_AHEAD + 4; row++)
        for (size_t col = 0; col < width; col += LINE)
            __builtin_prefetch(out + row * stride + col, 1);
}

/* The groups from the one with this index on. */
static inline struct scale_groups groups_from(struct scale_groups groups, size_t index)
{
    return (struct scale_groups){ groups.width, groups.scales + index, groups.zero_points + index };
}

static inline size_t group_at(const void *index, size_t i, size_t count)
{
    uint32_t group;

    memcpy(&group, (const uint8_t *)index + i * sizeof group, sizeof group);
    return group < count ? group : count - 1;
}

/* What this processor can run. */
unsigned cpu_features(void);

struct kernels kernels_for(unsigned cpu);

/* The definitions, which the SIMD versions also use for the values after their last vector. */
extern const struct kernels kernels_c;
extern const struct kernels kernels_avx2, kernels_neon;
error_kernel int4_errors_avx512;
