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
    STORAGE_VIEW,        /* through another tensor; see view.h */
    STORAGE_COUNT
};

/* Seen as a matrix: `cols` is the last dimension and `rows` the product of the others.
 * Where there is a scale, value = (code - zero_point) * scale. */
struct tensor {
    const char *name;
    struct shape shape;
    uint64_t rows, cols;
    enum storage storage;
    enum code code; /* CODE_FLOAT unless it has codes of a kind that we write too */
    const struct stored_tensor *data, *scale, *zero_point;
    const struct stored_tensor *scale_divisor; /* one number; where `scale` is Ascend's deq_scale */
    struct scale_grid grid;
    const struct view *view; /* for STORAGE_VIEW */
};

typedef ARRAY(struct tensor) tensor_list;

/* Whether the codes are of the encoding's kind, and the same columns share a scale. */
static inline bool has_codes_like(const struct tensor *tensor, const struct encoding *encoding)
{
    return tensor->scale && tensor->code == encoding->code &&
           tensor->grid.block.cols == group_width(encoding, tensor->cols);
}
