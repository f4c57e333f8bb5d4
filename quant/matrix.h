/* Row-major F32 matrices, and their products by OpenBLAS.
 *
 * Threaded sgemm gives different bits for different thread counts. So BLAS runs on one thread,
 * and callers share out tiles of a fixed size. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Distributions build OpenBLAS for at most this many callers at once. */
enum { MAX_BLAS_CALLERS = 64 };

/* OpenBLAS reserves this much address space for each caller, and spins for ever if it cannot. */
enum { BLAS_RESERVATION = 129 << 20 };

/* A view, which owns nothing. */
struct matrix {
    float *values;
    size_t rows, cols, stride;
};

static inline struct matrix matrix_of(float *values, size_t rows, size_t cols)
{
    return (struct matrix){ values, rows, cols, cols };
}

static inline float *row_of(struct matrix matrix, size_t row)
{
    return matrix.values + row * matrix.stride;
}

static inline struct matrix rows_of(struct matrix matrix, size_t first, size_t count)
{
    return (struct matrix){ row_of(matrix, first), count, matrix.cols, matrix.stride };
}

static inline struct matrix cols_of(struct matrix matrix, size_t first, size_t count)
{
    return (struct matrix){ matrix.values + first, matrix.rows, count, matrix.stride };
}

/* Call once, before any product. */
void blas_use_one_thread(void);

/* False for a serial build of OpenBLAS, whose callers may share one buffer: two products at once
 * then give wrong numbers. */
bool blas_is_thread_safe(void);

/* out = a b, and out = a b^T; with `adds`, out += those. */
void multiply(struct matrix out, struct matrix a, struct matrix b, bool adds);
void multiply_transposed(struct matrix out, struct matrix a, struct matrix b, bool adds);

/* out = a^T */
void transpose(struct matrix out, struct matrix a);

/* For symmetric matrices, kept as lower triangles. Where b is a, `out` is such a matrix, and its
 * upper triangle is left alone. The first is out += a^T b, and the second out -= a b^T. */
void add_column_products(struct matrix out, struct matrix a, struct matrix b);
void subtract_transposed(struct matrix out, struct matrix a, struct matrix b);

/* Replaces a by L of a = L L^T; false unless a is positive definite. */
bool cholesky_lower(struct matrix a);

/* a = a L^-T */
void divide_by_transposed_lower(struct matrix a, struct matrix lower);
