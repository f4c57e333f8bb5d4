/* Logical tensors: a model's parameters, each joined to the stored tensors that encode it. */
#pragma once

#include "formats/dialect.h"
#include "formats/shards.h"

/* Which scale an element takes. The tensor is a stack of slabs (one, or one per fused expert),
 * and a grid of blocks tiles each slab; those at the edges may be short. */
struct scale_grid {
    uint64_t slab_rows;
    struct scale_block block;
    uint64_t rows, cols; /* scales per slab */
};

/* Seen as a matrix: `cols` is the last dimension and `rows` the product of the others.
 * Where there is a scale, value = (code - zero_point) * scale. */
struct tensor {
    const char *name;
    struct shape shape;
    uint64_t rows, cols;
    const struct stored_tensor *data;
    uint64_t row_bytes; /* in `data` */
    bool is_packed;     /* bytes 128 above their value, four to an I32 */
    const struct stored_tensor *scale, *zero_point;
    const struct stored_tensor *scale_divisor; /* one number; where `scale` is Ascend's deq_scale */
    struct scale_grid grid;
};

typedef ARRAY(struct tensor) tensor_list;

/* Accounts for every stored tensor: as a parameter, as part of one, or as an activation scale
 * that is meaningless once the weights are decoded. Anything else is refused. */
int tensors_assemble(tensor_list *tensors, const struct shard_set *shards,
                     const struct dialect *dialect, struct arena *arena, struct error *err);

/* The index of the scale of a row's first block. */
static inline uint64_t first_scale_of_row(const struct scale_grid *grid, uint64_t row)
{
    return (row / grid->slab_rows * grid->rows + row % grid->slab_rows / grid->block.rows) *
           grid->cols;
}
