#include "quant/matrix.h"

#include <cblas.h>

void blas_use_one_thread(void)
{
    openblas_set_num_threads(1);
}

static void product(struct matrix out, struct matrix a, struct matrix b,
                    enum CBLAS_TRANSPOSE b_order, float kept)
{
    cblas_sgemm(CblasRowMajor, CblasNoTrans, b_order, (int)out.rows, (int)out.cols, (int)a.cols, 1,
                a.values, (int)a.stride, b.values, (int)b.stride, kept, out.values,
                (int)out.stride);
}

void multiply_transposed(struct matrix out, struct matrix a, struct matrix b, bool adds)
{
    product(out, a, b, CblasTrans, adds);
}

void multiply(struct matrix out, struct matrix a, struct matrix b)
{
    product(out, a, b, CblasNoTrans, 0);
}
