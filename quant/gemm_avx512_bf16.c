#include <immintrin.h>

#include "quant/gemm_kernel.h"

typedef __m512 vector;

enum { ROWS = 12, VECTORS = 2 };

static inline vector broadcast(const float *from)
{
    return _mm512_set1_ps(*from);
}

static inline vector multiply_add(vector sum, vector a, vector b)
{
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

#include "quant/gemm_loop.h"

static __m512i narrow(const float *first, const float *second)
{
    return (__m512i)_mm512_cvtne2ps_pbh(load(second), load(first));
}

static void narrow_run(float *lines, const float *rows, size_t stride, size_t count)
{
    for (size_t i = 0; i < count; i++)
        _mm512_storeu_si512(lines + i * LINE_WORDS,
                            narrow(rows + i * stride, rows + i * stride + LANES));
}

static void narrow_pairs(float *lines, const float *rows, size_t stride, size_t count)
{
    static const uint16_t by_turns[] = { 0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                         21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                         11, 27, 12, 28, 13, 29, 14, 30, 15, 31 };
    __m512i order = _mm512_loadu_si512(by_turns);

    for (size_t i = 0; i < count; i += 2)
        _mm512_storeu_si512(
            lines + i / 2 * LINE_WORDS,
            _mm512_permutexvar_epi16(order, narrow(rows + i * stride, rows + (i + 1) * stride)));
}

const struct gemm_kernel gemm_avx512_bf16 = { "AVX-512 BF16", multiply_tile,
                                              transpose_square_avx512, narrow_run, narrow_pairs };
