#include "formats/dialects/fp4.h"

#include <string.h>

#include "formats/dialects/packed.h"
#include "formats/view.h"

enum { MXFP4_GROUP = 32, NVFP4_GROUP = 16 };

static const struct packing mxfp4 = { "MXFP4", 4, ORDER_ROWS, .reading = READ_E2M1 };
static const struct packing nvfp4 = { "NVFP4", 4, ORDER_ROWS, .reading = READ_E2M1 };

/* compressed-tensors divides each scale by the tensor's own, and ModelOpt multiplies. */
static int take_global_scale(struct pairing *pairing, struct tensor *tensor)
{
    bool divides = ends_with(tensor->data->name, "_packed");
    const struct stored_tensor *scale =
        need_part(pairing, tensor, tensor->name, divides ? "_global_scale" : "_scale_2");

    if (!scale)
        return -1;
    if (!is_plain_float(scale->dtype) || shape_elements(scale->shape) != 1)
        return unsupported_tensor(pairing, scale, "is a global scale but is not one float");
    *(divides ? &tensor->scale_divisor : &tensor->scale_factor) = scale;
    return 0;
}

int pair_fp4(struct pairing *pairing, struct tensor *tensor)
{
    const struct stored_tensor *scale = tensor->scale;
    bool is_nvfp4 = scale->dtype == DTYPE_E4M3;
    int rank = tensor->shape.rank;
    uint64_t dims[MAX_RANK];

    if (!is_nvfp4 && !is_exponent(scale->dtype))
        return unsupported_tensor(pairing, scale, "is a scale of FP4 values, but not E4M3 or E8M0");
    if (rank < 2 || !tensor->data->size)
        return unsupported_tensor(pairing, tensor->data, "holds FP4 values, but no matrix of them");
    memcpy(dims, tensor->shape.dims, rank * sizeof *dims);
    dims[rank - 1] = tensor->cols *= 2;
    tensor->shape = shape_make(pairing->arena, rank, dims);
    tensor->storage = STORAGE_PACKED;
    tensor->packing = is_nvfp4 ? &nvfp4 : &mxfp4;
    set_groups(tensor, is_nvfp4 ? NVFP4_GROUP : MXFP4_GROUP);

    dims[rank - 1] = tensor->grid.cols;
    if (check_part_shape(pairing, tensor, scale, (struct shape){ rank, dims }))
        return -1;
    return is_nvfp4 ? take_global_scale(pairing, tensor) : 0;
}

/* gpt-oss has P_blocks [E, N, K / 32, 16] and P_scales, for a parameter P of shape [E, K, N]. */
static int pair_blocks(struct pairing *pairing, struct tensor *tensor)
{
    const struct stored_tensor *data = tensor->data;
    const uint64_t *dims = data->shape.dims;

    if (!ends_with(data->name, "_blocks"))
        return pair_usually(pairing, tensor);
    if (data->dtype != DTYPE_U8 || data->shape.rank != 4 || dims[3] != MXFP4_GROUP / 2 ||
        !data->size)
        return unsupported_tensor(pairing, data, "is not U8 of shape [experts, rows, groups, 16]");
    tensor->name = arena_copy(pairing->arena, data->name, strlen(data->name) - strlen("_blocks"));
    if (shards_find(pairing->shards, tensor->name, ""))
        return unsupported_tensor(pairing, data, "is also stored unpacked");
    tensor->rows = dims[0] * dims[1];
    tensor->cols = dims[2] * dims[3];
    tensor->shape = SHAPE(pairing->arena, dims[0], dims[1], tensor->cols);
    tensor->scale = need_part(pairing, tensor, tensor->name, "_scales");
    if (!tensor->scale || pair_fp4(pairing, tensor))
        return -1;
    *tensor = view_transposed(tensor, pairing->arena);
    return 0;
}

static int read_mxfp4(struct dialect *dialect, struct error *err)
{
    (void)err;
    dialect->scheme = NULL;
    dialect->has_packed_codes = true;
    return 0;
}

const struct dialect_kind mxfp4_dialect = { "mxfp4", read_mxfp4, .pair = pair_blocks };
