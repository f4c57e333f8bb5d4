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
    return _mm512_fmadd_ps(a, b, sum);
}

#include "quant/gemm_loop.h"

/* Interleaving the upper half with the lower four times is a transposition. */
void transpose_square_avx512(float *lines, const float *square, size_t stride, size_t count)
{
    __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
    vector rows[LANES], mixed[LANES];

#pragma GCC unroll 16
    for (size_t i = 0; i < LANES; i++)
        rows[i] = load(square + i * stride);
#pragma GCC unroll 4
    for (size_t step = 1; step < LANES; step *= 2) {
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++)
            mixed[i] =
                _mm512_permutex2var_ps(rows[i / 2], i % 2 ? high : low, rows[(i + LANES) / 2]);
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < LANES; i++)
        if (i < count)
            _mm512_storeu_ps(lines + i * LINE_WORDS, rows[i]);
}

const struct gemm_kernel gemm_avx512 = { "AVX-512", multiply_tile,
                                         .transpose = transpose_square_avx512 };
