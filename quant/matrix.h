/* Row-major F32 matrices. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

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

/* The same, but with fewer where the matrix ends. */
static inline struct matrix rows_from(struct matrix matrix, size_t first, size_t most)
{
    return rows_of(matrix, first, matrix.rows - first < most ? matrix.rows - first : most);
}

static inline struct matrix cols_from(struct matrix matrix, size_t first, size_t most)
{
    return cols_of(matrix, first, matrix.cols - first < most ? matrix.cols - first : most);
}
