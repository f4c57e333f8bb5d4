#include <immintrin.h>

#include "quant/gemm_kernel.h"

typedef __m256 vector;

enum { ROWS = 6, VECTORS = 2 };

static inline vector broadcast(const float *from)
{
    return _mm256_set1_ps(*from);
}

static inline vector multiply_add(vector sum, vector a, vector b)
{
    return _mm256_fmadd_ps(a, b, sum);
}

#include "quant/gemm_loop.h"

static void transpose_square(float *lines, const float *square, size_t stride, size_t count)
{
    kernels_avx2.transpose(lines, LINE_WORDS, square, stride, LINE_WORDS, count);
}

const struct gemm_kernel gemm_avx2 = { "AVX2", multiply_tile, .transpose = transpose_square };
