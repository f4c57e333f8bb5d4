#include "quant/gemm_kernel.h"

typedef float vector __attribute__((vector_size(16)));

enum { ROWS = 4, VECTORS = 2 };

static inline vector broadcast(const float *from)
{
    return (vector){ *from, *from, *from, *from };
}

static inline vector multiply_add(vector sum, vector a, vector b)
{
    return sum + a * b;
}

#include "quant/gemm_loop.h"

static void transpose_square(float *lines, const float *square, size_t stride, size_t count)
{
    kernels_c.transpose(lines, LINE_WORDS, square, stride, LINE_WORDS, count);
}

const struct gemm_kernel gemm_c = { "C", multiply_tile, .transpose = transpose_square };
