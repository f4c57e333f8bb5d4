/* Every kernel of matrix products that this processor has, against sums in double precision. */
#include <math.h>
#include <stdlib.h>

#include "quant/gemm.h"
#include "tests/kernels/check.h"

struct shape {
    size_t rows, cols, depth;
};

/* Around a strip, a tile, a line and a block. */
static const struct shape shapes[] = { { 1, 1, 1 },    { 11, 15, 15 },  { 12, 32, 32 },
                                       { 13, 33, 33 }, { 97, 17, 513 }, { 25, 385, 70 } };

/* It ends at a page that cannot be touched. Its values need all of F32's bits. */
static struct matrix fenced_matrix(int place, size_t height, size_t width)
{
    float *values = (float *)fenced(place, height * width * sizeof(float), 0, false);

    for (size_t i = 0; i < height * width; i++)
        values[i] = sinf((float)(i * 7 + place));
    return matrix_of(values, height, width);
}

static struct operand operand_of(int place, size_t rows, size_t cols, bool is_transposed)
{
    return is_transposed ? transposed(fenced_matrix(place, cols, rows))
                         : as_is(fenced_matrix(place, rows, cols));
}

static double element_of(struct operand x, size_t row, size_t col, enum precision precision)
{
    float value = x.is_transposed ? row_of(x.matrix, col)[row] : row_of(x.matrix, row)[col];
    int exponent;
    double fraction = frexpf(value, &exponent);

    return precision == PRECISION_F32 ? value : ldexp(rint(fraction * 256) / 256, exponent);
}

static void check_product(struct gemm gemm, struct shape shape, unsigned variant)
{
    static const double kept[] = { 0, 1, 1 }, signs[] = { 1, 1, -1 };
    enum gemm_update update = variant / 4;
    struct operand left = operand_of(0, shape.rows, shape.depth, variant & 1);
    struct operand right = operand_of(1, shape.depth, shape.cols, variant & 2);
    struct matrix out = fenced_matrix(2, shape.rows, shape.cols);

    gemm_multiply(gemm, out, update, left, right);
    for (size_t i = 0; i < shape.rows * shape.cols; i++) {
        double wanted = kept[update] * sinf((float)(i * 7 + 2)), size = 1;
        for (size_t k = 0; k < shape.depth; k++) {
            double term = element_of(left, i / shape.cols, k, gemm.precision) *
                          element_of(right, k, i % shape.cols, gemm.precision);
            wanted += signs[update] * term;
            size += fabs(term);
        }
        if (!(fabs(out.values[i] - wanted) <= 2e-6 * size))
            report_failure("%s, %zu x %zu x %zu, variant %u: element %zu is %g, not %g",
                           gemm.kernel->name, shape.rows, shape.cols, shape.depth, variant, i,
                           out.values[i], wanted);
    }
}

static void check_kernel(const struct gemm_kernel *kernel)
{
    enum { VARIANTS = 12 };

    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
        for (unsigned variant = 0; variant < VARIANTS; variant++) {
            check_product((struct gemm){ kernel, PRECISION_BF16 }, shapes[i], variant);
            if (!kernel->narrow_run)
                check_product((struct gemm){ kernel, PRECISION_F32 }, shapes[i], variant);
        }
}

void check_products(void)
{
    check_kernel(&gemm_c);
    check_kernel(gemm_for(PRECISION_F32).kernel);
    if (gemm_for(PRECISION_BF16).kernel->narrow_run)
        check_kernel(gemm_for(PRECISION_BF16).kernel);
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        check_kernel(&gemm_avx2);
#endif
}
