/* Logical tensors: a model's parameters, each joined to the stored tensors that encode it. */
#pragma once

#include "formats/shards.h"
#include "quant/encoding.h"

/* Which scale an element takes. The tensor is a stack of slabs (one, or one per fused expert),
 * and a grid of blocks tiles each slab; those at the edges may be short. */
struct scale_grid {
    uint64_t slab_rows;
    struct scale_block block;
    uint64_t rows, cols; /* scales per slab */
};

/* How the stored tensors hold a tensor. Each kind has a codec in src/source/. */
enum storage {
    STORAGE_PLAIN,       /* not quantized */
    STORAGE_BYTES,       /* FP8 or INT8, as the dtype says */
    STORAGE_INT8_IN_I32, /* compressed-tensors' weight_packed */
    STORAGE_PACKED,      /* other codes, as a `struct packing` says */
    STORAGE_VIEW,        /* through another tensor; see view.h */
    STORAGE_COUNT
};

/* Where the codes of a matrix [N, K] lie. In a byte or a word, the first takes the lowest bits. */
enum code_order {
    ORDER_ROWS,      /* row by row; a row may be padded */
    ORDER_ROW_PAIRS, /* [N / 2, K]: a byte has one column of two rows */
    ORDER_GPTQ,      /* transposed, and a word has several columns of one row */
    ORDER_AWQ,       /* transposed, and a word has one column of rows 0, 2, 4, 6, 1, 3, 5, 7 */
};

enum code_reading {
    READ_SIGNED, /* two's complement */
    READ_OFFSET, /* 2^(bits - 1) above its value */
    READ_E2M1,
};

/* A way to store codes. Zero points of dtype I32 are packed like the codes, but along N.
 * With transposed codes, they and the scales are transposed too. */
struct packing {
    const char *name;
    unsigned bits; /* that a code takes in the file: 4 or 8 */
    enum code_order order;
    enum code_reading reading;
    unsigned zero_point_shortfall; /* GPTQ v1 stores each less one */
};

static inline bool is_transposed_packing(const struct packing *packing)
{
    return packing && (packing->order == ORDER_GPTQ || packing->order == ORDER_AWQ);
}

/* Limits on a row with transposed codes or a group_index: its codec holds all of its scales. */
enum { MAX_TRANSPOSED_COLS = 131072, MAX_ROW_GROUPS = 4096 };

/* Seen as a matrix: `cols` is the last dimension and `rows` the product of the others.
 * Where there is a scale, value = (code - zero_point) * scale. */
struct tensor {
    const char *name;
    struct shape shape;
    uint64_t rows, cols;
    enum storage storage;
    enum code code; /* CODE_FLOAT unless it has codes of a kind that we write too */
    const struct stored_tensor *data, *scale, *zero_point;

    /* At most one of these three. */
    const struct stored_tensor *scale_divisor; /* one number */
    const struct stored_tensor *scale_factor;  /* one number, or one for each row */
    const struct stored_tensor *group_index;   /* I32: each column's column of the grid */

    const struct packing *packing; /* for STORAGE_PACKED, and views of it */
    struct scale_grid grid;
    const struct view *view; /* for STORAGE_VIEW */
};

typedef ARRAY(struct tensor) tensor_list;

/* Where an element's scale is among all of them, unless they are transposed. */
static inline uint64_t scale_index(const struct tensor *tensor, uint64_t row, uint64_t col)
{
    const struct scale_grid *grid = &tensor->grid;
    uint64_t slab = row / grid->slab_rows, row_in_slab = row % grid->slab_rows;

    return (slab * grid->rows + row_in_slab / grid->block.rows) * grid->cols +
           col / grid->block.cols;
}

/* Whether the codes are of the encoding's kind, and each of its groups has one scale here. */
static inline bool has_codes_like(const struct tensor *tensor, const struct encoding *encoding)
{
    uint64_t own = tensor->grid.block.cols;

    return tensor->scale && tensor->code == encoding->code &&
           (own == tensor->cols || own % group_width(encoding, tensor->cols) == 0);
}
