#include "quant/matrix.h"

#include CBLAS_HEADER

/* OpenBLAS has LAPACK's Fortran entry points, but not always a header for them. */
void spotrf_(const char *triangle, const blasint *side, float *a, const blasint *stride,
             blasint *failed_at);

void blas_use_one_thread(void)
{
    openblas_set_num_threads(1);
}

bool blas_is_thread_safe(void)
{
    return openblas_get_parallel() != OPENBLAS_SEQUENTIAL;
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

void multiply(struct matrix out, struct matrix a, struct matrix b, bool adds)
{
    product(out, a, b, CblasNoTrans, adds);
}

void transpose(struct matrix out, struct matrix a)
{
    cblas_somatcopy(CblasRowMajor, CblasTrans, (int)a.rows, (int)a.cols, 1, a.values, (int)a.stride,
                    out.values, (int)out.stride);
}

static void update(struct matrix out, struct matrix a, struct matrix b, bool by_columns,
                   float factor)
{
    enum CBLAS_TRANSPOSE a_order = by_columns ? CblasTrans : CblasNoTrans;
    int depth = (int)(by_columns ? a.rows : a.cols);

    if (a.values == b.values)
        cblas_ssyrk(CblasRowMajor, CblasLower, a_order, (int)out.rows, depth, factor, a.values,
                    (int)a.stride, 1, out.values, (int)out.stride);
    else
        cblas_sgemm(CblasRowMajor, a_order, by_columns ? CblasNoTrans : CblasTrans, (int)out.rows,
                    (int)out.cols, depth, factor, a.values, (int)a.stride, b.values, (int)b.stride,
                    1, out.values, (int)out.stride);
}

void add_column_products(struct matrix out, struct matrix a, struct matrix b)
{
    update(out, a, b, true, 1);
}

void subtract_transposed(struct matrix out, struct matrix a, struct matrix b)
{
    update(out, a, b, false, -1);
}

bool cholesky_lower(struct matrix a)
{
    blasint side = (blasint)a.rows, stride = (blasint)a.stride, failed_at;

    spotrf_("U", &side, a.values, &stride, &failed_at); /* Fortran's upper is our lower */
    return !failed_at;
}

void divide_by_transposed_lower(struct matrix a, struct matrix lower)
{
    cblas_strsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, (int)a.rows,
                (int)a.cols, 1, lower.values, (int)lower.stride, a.values, (int)a.stride);
}
