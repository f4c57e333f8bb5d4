#include <arm_neon.h>

#include "quant/gemm_kernel.h"

typedef float32x4_t vector;

enum { ROWS = 6, VECTORS = 4 };

static inline vector broadcast(const float *from)
{
    return vdupq_n_f32(*from);
}

static inline vector multiply_add(vector sum, vector a, vector b)
{
    return vfmaq_f32(sum, a, b);
}

#include "quant/gemm_loop.h"

static void transpose_square(float *lines, const float *square, size_t stride, size_t count)
{
    kernels_neon.transpose(lines, LINE_WORDS, square, stride, LINE_WORDS, count);
}

const struct gemm_kernel gemm_neon = { "NEON", multiply_tile, .transpose = transpose_square };
