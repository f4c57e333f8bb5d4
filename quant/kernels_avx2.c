/* floats.h explains the bit manipulations. */
#include <immintrin.h>

#include "quant/floats.h"
#include "quant/kernels.h"

static __m128i load_128(const void *in, size_t byte)
{
    fetch_ahead(in, byte);
    return _mm_loadu_si128((const __m128i *)((const uint8_t *)in + byte));
}

static void store_256(void *out, size_t byte, __m256i value)
{
    _mm256_storeu_si256((__m256i *)((uint8_t *)out + byte), value);
}

/* Stores sixteen FP16 values times `scale`. */
static void store_scaled_halves(float *out, __m256i halves, __m256 scale)
{
    __m256 low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));

    _mm256_storeu_ps(out, _mm256_mul_ps(low, scale));
    _mm256_storeu_ps(out + 8, _mm256_mul_ps(high, scale));
}

static void from_e4m3_avx2(float *out, const void *in, size_t n, float scale)
{
    float folded = scale * 256.0f; /* exact, unless it overflows */
    size_t i = 0;

    for (; isfinite(folded) && i + 16 <= n; i += 16) {
        __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(in, i)), 7);
        __m256i halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), wide);
        __m256i carry = _mm256_add_epi16(halves, _mm256_set1_epi16(0x80));
        __m256i nan = _mm256_and_si256(carry, _mm256_set1_epi16(0x4000));
        store_scaled_halves(out + i, _mm256_or_si256(halves, nan), _mm256_set1_ps(folded));
    }
    if (i < n)
        kernels_c.from_e4m3(out + i, (const uint8_t *)in + i, n - i, scale);
}

static void from_e5m2_avx2(float *out, const void *in, size_t n, float scale)
{
    size_t i = 0;

    for (; i + 16 <= n; i += 16) {
        __m256i halves = _mm256_slli_epi16(_mm256_cvtepu8_epi16(load_128(in, i)), 8);
        store_scaled_halves(out + i, halves, _mm256_set1_ps(scale));
    }
    if (i < n)
        kernels_c.from_e5m2(out + i, (const uint8_t *)in + i, n - i, scale);
}

/* Flipping the top bit of a code takes 128 from it. Returns how many values it did. */
static size_t from_bytes(float *out, const uint8_t *in, size_t n, float scale, uint8_t flip)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        __m128i codes = _mm_loadl_epi64((const __m128i *)(in + i));
        __m256i wide = _mm256_cvtepi8_epi32(_mm_xor_si128(codes, _mm_set1_epi8((char)flip)));
        _mm256_storeu_ps(out + i, _mm256_mul_ps(_mm256_cvtepi32_ps(wide), _mm256_set1_ps(scale)));
    }
    return i;
}

static void from_i8_avx2(float *out, const void *in, size_t n, float scale)
{
    size_t i = from_bytes(out, in, n, scale, 0);
    kernels_c.from_i8(out + i, (const uint8_t *)in + i, n - i, scale);
}

static void from_u8_avx2(float *out, const void *in, size_t n, float scale)
{
    size_t i = from_bytes(out, in, n, scale, 0x80);
    kernels_c.from_u8(out + i, (const uint8_t *)in + i, n - i, scale);
}

static __m256 load_i8(const uint8_t *in)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)in)));
}

static __m256 load_e5m2(const uint8_t *in)
{
    __m128i codes = _mm_loadl_epi64((const __m128i *)in);
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), codes));
}

#define INLINED static inline __attribute__((always_inline)) /* so that `load` is too */

/* `n` is at least 8. The last vector may overlap the one before. */
INLINED void from_group(float *out, const uint8_t *in, size_t n, struct scale_groups group,
                        __m256 (*load)(const uint8_t *))
{
    __m256 scale = _mm256_set1_ps(*group.scales), zero_point = _mm256_set1_ps(*group.zero_points);

    for (size_t i = 0; i < n - 8; i += 8)
        _mm256_storeu_ps(out + i, _mm256_mul_ps(_mm256_sub_ps(load(in + i), zero_point), scale));
    _mm256_storeu_ps(out + n - 8,
                     _mm256_mul_ps(_mm256_sub_ps(load(in + n - 8), zero_point), scale));
}

INLINED void from_groups(float *out, const uint8_t *in, size_t n, struct scale_groups groups,
                         __m256 (*load)(const uint8_t *), group_kernel *rest)
{
    size_t i = 0;

    /* With a constant width, a short group needs no loop of its own. */
    for (; groups.width == 16 && i + 16 <= n; i += 16, groups = groups_from(groups, 1))
        from_group(out + i, in + i, 16, groups, load);
    for (; groups.width == 32 && i + 32 <= n; i += 32, groups = groups_from(groups, 1))
        from_group(out + i, in + i, 32, groups, load);
    for (size_t count; groups.width >= 8 && i + 8 <= n;
         i += count, groups = groups_from(groups, 1)) {
        count = n - i < groups.width ? n - i : groups.width;
        from_group(out + i, in + i, count, groups, load);
    }
    if (i < n)
        rest(out + i, in + i, n - i, groups);
}

static void from_i8_groups_avx2(float *out, const void *in, size_t n, struct scale_groups groups)
{
    from_groups(out, in, n, groups, load_i8, kernels_c.from_i8_groups);
}

static void from_e5m2_groups_avx2(float *out, const void *in, size_t n, struct scale_groups groups)
{
    from_groups(out, in, n, groups, load_e5m2, kernels_c.from_e5m2_groups);
}

static __m256 broadcast_grid(const struct affine *grid)
{
    double both;

    memcpy(&both, grid, sizeof both);
    return _mm256_castpd_ps(_mm256_set1_pd(both));
}

/* Those of groups 0, 1, 4 and 5. The gather instruction is several times slower on many CPUs. */
static __m256 load_grids(const struct affine *grids, const uint32_t *groups)
{
    __m256 low =
        _mm256_blend_ps(broadcast_grid(grids + groups[0]), broadcast_grid(grids + groups[1]), 0xcc);
    __m256 high =
        _mm256_blend_ps(broadcast_grid(grids + groups[4]), broadcast_grid(grids + groups[5]), 0xcc);

    return _mm256_blend_ps(low, high, 0xf0);
}

static void from_indexed_i8_avx2(float *out, const void *in, size_t n, const void *index,
                                 const struct affine *grids, size_t count)
{
    const uint8_t *codes = in, *indices = index;
    size_t i = 0;

    for (; i + 8 <= n; i += 8) {
        __m256i stated = _mm256_loadu_si256((const __m256i *)(indices + 4 * i));
        __m256i group = _mm256_min_epu32(stated, _mm256_set1_epi32((int)count - 1));
        uint32_t groups[8];
        store_256(groups, 0, group);
        __m256 first = load_grids(grids, groups), second = load_grids(grids, groups + 2);
        __m256 shifted = _mm256_sub_ps(load_i8(codes + i), _mm256_shuffle_ps(first, second, 0xdd));
        _mm256_storeu_ps(out + i, _mm256_mul_ps(shifted, _mm256_shuffle_ps(first, second, 0x88)));
    }
    kernels_c.from_indexed_i8(out + i, codes + i, n - i, indices + 4 * i, grids, count);
}

/* Four columns of eight rows: each lane transposes a square. */
static void transpose_two_squares(float *out, size_t out_stride, const float *in, size_t in_stride)
{
    __m256 rows[4], pairs[4];

    for (size_t i = 0; i < 4; i++)
        rows[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(in + i * in_stride)),
                                       _mm_loadu_ps(in + (i + 4) * in_stride), 1);
    for (size_t i = 0; i < 4; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    for (size_t i = 0; i < 2; i++) {
        _mm256_storeu_ps(out + 2 * i * out_stride, _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44));
        _mm256_storeu_ps(out + (2 * i + 1) * out_stride,
                         _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xee));
    }
}

static void transpose_avx2(float *out, size_t out_stride, const float *in, size_t in_stride,
                           size_t rows, size_t cols)
{
    size_t whole_rows = rows - rows % 8, whole_cols = cols - cols % 4;

    for (size_t col = 0; col < whole_cols; col += 4) {
        fetch_rows_ahead(out + col * out_stride, out_stride, rows);
        for (size_t row = 0; row < whole_rows; row += 8)
            transpose_two_squares(out + col * out_stride + row, out_stride,
                                  in + row * in_stride + col, in_stride);
    }
    kernels_c.transpose(out + whole_rows, out_stride, in + whole_rows * in_stride, in_stride,
                        rows - whole_rows, whole_cols);
    kernels_c.transpose(out + whole_cols * out_stride, out_stride, in + whole_cols, in_stride, rows,
                        cols - whole_cols);
}

static void look_up_32_nibbles(uint8_t *out, const void *in, size_t i, __m256i entries)
{
    __m256i wide = _mm256_cvtepu8_epi16(load_128(in, i / 2));
    __m256i spread = _mm256_or_si256(wide, _mm256_slli_epi16(wide, 4));

    store_256(out, i, _mm256_shuffle_epi8(entries, _mm256_and_si256(spread, _mm256_set1_epi8(15))));
}

static void look_up_nibbles_avx2(uint8_t *out, const void *in, size_t n, const uint8_t table[16])
{
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    size_t done = n < 32 ? 0 : n - n % 2;

    /* The last vector may overlap the one before. */
    for (size_t i = 0; i < done; i += 32)
        look_up_32_nibbles(out, in, i + 32 <= done ? i : done - 32, entries);
    if (done < n)
        kernels_c.look_up_nibbles(out + done, (const uint8_t *)in + done / 2, n - done, table);
}

static __m256 clamped_quotient(const float *in, float scale, float limit)
{
    __m256 quotient = _mm256_div_ps(_mm256_loadu_ps(in), _mm256_set1_ps(scale));
    return _mm256_max_ps(_mm256_min_ps(quotient, _mm256_set1_ps(limit)), _mm256_set1_ps(-limit));
}

/* Thirty-two integers from -128 to 127 as bytes. Packing works by lanes; the permutation undoes
 * the interleaving that this causes. */
static __m256i pack_bytes(const __m256i words[4])
{
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]),
                                       _mm256_packs_epi32(words[2], words[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

static __m256i round_off(__m256i bits, int count)
{
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, count), _mm256_set1_epi32(1));
    __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32((1 << (count - 1)) - 1));
    return _mm256_srli_epi32(_mm256_add_epi32(bits, bias), count);
}

/* The codes, sign-extended. */
static __m256i e4m3_codes(__m256 value)
{
    __m256 magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), value);
    __m256i rebiased =
        _mm256_sub_epi32(_mm256_castps_si256(magnitude), _mm256_set1_epi32((127 - 7) << 23));
    __m256i subnormal = _mm256_cvtps_epi32(_mm256_mul_ps(magnitude, _mm256_set1_ps(0x1p9f)));
    __m256 is_small = _mm256_cmp_ps(magnitude, _mm256_set1_ps(E4M3_LEAST_NORMAL), _CMP_LT_OQ);
    __m256i code =
        _mm256_blendv_epi8(round_off(rebiased, 20), subnormal, _mm256_castps_si256(is_small));
    __m256i sign = _mm256_slli_epi32(_mm256_srai_epi32(_mm256_castps_si256(value), 31), 7);
    return _mm256_or_si256(code, sign);
}

static void to_e4m3_avx2(uint8_t *out, const float *in, size_t n, float scale)
{
    size_t i = 0;

    for (; i + 32 <= n; i += 32) {
        __m256i words[4];
        for (size_t j = 0; j < 4; j++)
            words[j] = e4m3_codes(clamped_quotient(in + i + 8 * j, scale, E4M3_LARGEST));
        store_256(out, i, pack_bytes(words));
    }
    kernels_c.to_e4m3(out + i, in + i, n - i, scale);
}

static void to_i8_avx2(uint8_t *out, const float *in, size_t n, float scale)
{
    size_t i = 0;

    for (; i + 32 <= n; i += 32) {
        __m256i words[4];
        for (size_t j = 0; j < 4; j++)
            words[j] = _mm256_cvtps_epi32(clamped_quotient(in + i + 8 * j, scale, 127));
        store_256(out, i, pack_bytes(words));
    }
    kernels_c.to_i8(out + i, in + i, n - i, scale);
}

static __m256 within_int4(__m256 value)
{
    return _mm256_max_ps(_mm256_min_ps(value, _mm256_set1_ps(7)), _mm256_set1_ps(-8));
}

static void to_i4_avx2(uint8_t *out, const float *in, size_t n, float scale)
{
    size_t i = 0;

    for (; i + 32 <= n; i += 32) {
        __m256i words[4];
        for (size_t j = 0; j < 4; j++) {
            __m256 quotient = _mm256_div_ps(_mm256_loadu_ps(in + i + 8 * j), _mm256_set1_ps(scale));
            words[j] = _mm256_cvtps_epi32(within_int4(quotient));
        }
        store_256(out, i, pack_bytes(words));
    }
    if (i < n)
        kernels_c.to_i4(out + i, in + i, n - i, scale);
}

static __m256 add_int4_error(__m256 sum, const float *in, const float *importance, size_t i,
                             __m256 inverses)
{
    __m256 exact = _mm256_mul_ps(_mm256_broadcast_ss(in + i), inverses);
    __m256 code =
        _mm256_round_ps(within_int4(exact), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 error = _mm256_sub_ps(exact, code), cost = _mm256_mul_ps(error, error);

    if (importance)
        cost = _mm256_mul_ps(cost, _mm256_broadcast_ss(importance + i));
    return _mm256_add_ps(sum, cost);
}

/* Each lane tries one scale. */
static void int4_errors_avx2(float errors[TRIED_SCALES], const float *in, const float *importance,
                             size_t n, const float inverses[TRIED_SCALES])
{
    __m256 tried = _mm256_loadu_ps(inverses), even = _mm256_setzero_ps(), odd = even;
    size_t i = 0;

    for (; i + 2 <= n; i += 2) {
        even = add_int4_error(even, in, importance, i, tried);
        odd = add_int4_error(odd, in, importance, i + 1, tried);
    }
    if (i < n)
        even = add_int4_error(even, in, importance, i, tried);
    _mm256_storeu_ps(errors, _mm256_add_ps(even, odd));
}

static void from_bf16_avx2(float *out, const void *in, size_t n)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8)
        store_256(out + i, 0, _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(in, 2 * i)), 16));
    kernels_c.from_bf16(out + i, (const uint8_t *)in + 2 * i, n - i);
}

static void from_f16_avx2(float *out, const void *in, size_t n)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(load_128(in, 2 * i)));
    kernels_c.from_f16(out + i, (const uint8_t *)in + 2 * i, n - i);
}

/* Loads with every NaN replaced by the one that narrows to BF16_NAN and F16_NAN. */
static __m256 load_with_plain_nan(const float *in)
{
    __m256 value = _mm256_loadu_ps(in);
    __m256 nan = _mm256_castsi256_ps(_mm256_set1_epi32(BF16_NAN << 16));
    return _mm256_blendv_ps(value, nan, _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
}

static void to_bf16_avx2(void *out, const float *in, size_t n)
{
    size_t i = 0;

    for (; i + 16 <= n; i += 16) {
        __m256i low = round_off(_mm256_castps_si256(load_with_plain_nan(in + i)), 16);
        __m256i high = round_off(_mm256_castps_si256(load_with_plain_nan(in + i + 8)), 16);
        store_256(out, 2 * i, _mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), 0xd8));
    }
    kernels_c.to_bf16((uint8_t *)out + 2 * i, in + i, n - i);
}

static void to_f16_avx2(void *out, const float *in, size_t n)
{
    size_t i = 0;

    for (; i + 8 <= n; i += 8)
        _mm_storeu_si128((__m128i *)((uint8_t *)out + 2 * i),
                         _mm256_cvtps_ph(load_with_plain_nan(in + i), _MM_FROUND_TO_NEAREST_INT));
    kernels_c.to_f16((uint8_t *)out + 2 * i, in + i, n - i);
}

static float max_magnitude_avx2(const float *in, size_t n)
{
    __m256i most[2] = { _mm256_setzero_si256(), _mm256_setzero_si256() };
    float candidates[9];
    size_t i = 0;

    for (; i + 16 <= n; i += 16)
        for (size_t j = 0; j < 2; j++) {
            __m256 magnitude =
                _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(in + i + 8 * j));
            most[j] = _mm256_max_epi32(most[j], _mm256_castps_si256(magnitude));
        }
    store_256(candidates, 0, _mm256_max_epi32(most[0], most[1]));
    candidates[8] = kernels_c.max_magnitude(in + i, n - i);
    return kernels_c.max_magnitude(candidates, 9);
}

const struct kernels kernels_avx2 = {
    .from_e4m3 = from_e4m3_avx2,
    .from_e5m2 = from_e5m2_avx2,
    .from_i8 = from_i8_avx2,
    .from_u8 = from_u8_avx2,
    .to_e4m3 = to_e4m3_avx2,
    .to_i8 = to_i8_avx2,
    .to_i4 = to_i4_avx2,
    .int4_errors = int4_errors_avx2,
    .from_bf16 = from_bf16_avx2,
    .from_f16 = from_f16_avx2,
    .to_bf16 = to_bf16_avx2,
    .to_f16 = to_f16_avx2,
    .from_i8_groups = from_i8_groups_avx2,
    .from_e5m2_groups = from_e5m2_groups_avx2,
    .from_indexed_i8 = from_indexed_i8_avx2,
    .transpose = transpose_avx2,
    .look_up_nibbles = look_up_nibbles_avx2,
    .max_magnitude = max_magnitude_avx2,
};
