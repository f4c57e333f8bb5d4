#include "formats/tensor.h"

#include <stdlib.h>
#include <string.h>

#include "formats/scale_grid.h"

/* All of these lists hold last components of names: a model's own parameters may end in "scale". */

/* What may follow a module's name, to give the scale of its weight. */
static const char *const scale_suffixes[] = { ".weight_scale_inv", ".weight_scale", ".scale",
                                              ".qscale_weight",    ".scale_weight", NULL };

/* What may follow the name of a parameter that is not a ".weight", such as fused experts. */
static const char *const parameter_scale_suffixes[] = { "_scale_inv", "_scale", NULL };

static const char *const activation_scales[] = { "input_scale",
                                                 "input_zero_point",
                                                 "input_global_scale",
                                                 "input_scale_ub",
                                                 "activation_scale",
                                                 "*_activation_scale",
                                                 "*_proj_input_scale",
                                                 "qscale_act",
                                                 "scale_input",
                                                 "output_scale",
                                                 "output_zero_point",
                                                 "[kvq]_scale",
                                                 "[kvq]_zero_point",
                                                 "kv_scale",
                                                 "input_offset",
                                                 "kv_cache_scale",
                                                 "kv_cache_offset",
                                                 "prob_output_scale",
                                                 NULL };

/* Parts of encodings that are not read here, for checkpoints whose config does not name theirs. */
static const char *const foreign_parts[] = { "qweight",
                                             "qzeros",
                                             "weight_g_idx",
                                             "weight_scale_2",
                                             "weight_global_scale",
                                             "pre_quant_scale",
                                             "*_proj_blocks",
                                             "absmax",
                                             "SCB",
                                             "deq_scale",
                                             NULL };

/* Whole names. msModelSlim may add a bias to a norm, and cancel it inside quant_bias. */
static const char *const shifted_norm_parts[] = { "model.layers.*layernorm.bias",
                                                  "*norm.module.weight", NULL };

/* Parts that mean nothing unless a quantized weight claims them. */
static const char *const weight_parts[] = { "weight_scale_inv",  "weight_scale",
                                            "qscale_weight",     "*_proj_scale_inv",
                                            "weight_zero_point", NULL };

struct assembly {
    const struct shard_set *shards;
    const struct dialect *dialect;
    struct arena *arena;
    bool *claimed; /* for each stored tensor: whether it is part of another */
    struct error *err;
};

static const struct stored_tensor *claim(struct assembly *assembly, const char *stem,
                                         const char *suffix)
{
    const struct stored_tensor *part = shards_find(assembly->shards, stem, suffix);

    if (part)
        assembly->claimed[part - assembly->shards->tensors.items] = true;
    return part;
}

static int unsupported(const struct assembly *assembly, const struct stored_tensor *stored,
                       const char *what)
{
    return unsupported_input(assembly->err,
                             "%s: tensor %s (%s) %s, which is not supported; " DECODE_REMEDY,
                             stored->file->path, stored->name, dtype_name(stored->dtype), what);
}

static int find_scale(struct assembly *assembly, struct tensor *tensor, const char *stem,
                      const char *const *suffixes)
{
    for (; *suffixes; suffixes++) {
        const struct stored_tensor *scale = claim(assembly, stem, *suffixes);
        if (scale && tensor->scale)
            return refuse(
                assembly->err,
                "%s: %s has two scales, %s and %s; remove the one that its loader does not use",
                scale->file->path, tensor->name, tensor->scale->name, scale->name);
        if (scale)
            tensor->scale = scale;
    }
    return 0;
}

/* A table too large for one shard is stored as X.shard_0.weight, X.shard_1.weight and so on. The
 * pieces share the one number in X.weight_scale. */
static int find_shared_scale(struct assembly *assembly, struct tensor *tensor, const char *module)
{
    const char *piece = last_part(module, '.');

    if (piece == module || !matches_any(piece, LIST("shard_[0-9]*")))
        return 0;
    tensor->scale =
        claim(assembly, arena_copy(assembly->arena, module, piece - module), "weight_scale");
    if (tensor->scale && shape_elements(tensor->scale->shape) != 1)
        return unsupported(assembly, tensor->scale, "is shared by pieces but is not one number");
    return 0;
}

/* A packed row is padded to whole words; weight_shape has the true width. */
static int unpack_shape(struct assembly *assembly, struct tensor *tensor, const char *module)
{
    const struct stored_tensor *data = tensor->data;
    const struct stored_tensor *stated = claim(assembly, module, ".weight_shape");
    uint64_t dims[2] = { 0, 0 };

    if (stated && (stated->dtype == DTYPE_I64 || stated->dtype == DTYPE_I32) &&
        shape_elements(stated->shape) == 2)
        for (size_t i = 0, width = dtype_bytes(stated->dtype); i < 2; i++)
            if (input_read(stated->file, stated->offset + i * width, &dims[i], width,
                           assembly->err))
                return -1;
    if (!assembly->dialect->format || data->dtype != DTYPE_I32 || data->shape.rank != 2 ||
        dims[0] != tensor->rows || divide_up(dims[1], 4) != tensor->cols)
        return unsupported(assembly, data, "is packed, as 4-bit weights are, but not as INT8");
    tensor->name = arena_printf(assembly->arena, "%s.weight", module);
    tensor->shape = shape_make(assembly->arena, 2, dims);
    tensor->cols = dims[1];
    tensor->storage = STORAGE_INT8_IN_I32;
    if (shards_find(assembly->shards, module, ".weight"))
        return unsupported(assembly, data, "is also stored unpacked");
    return 0;
}

/* One for each scale. Packed ones have four rows' bytes in each word. */
static bool zero_point_fits(const struct tensor *tensor)
{
    struct shape zero = tensor->zero_point->shape, scale = tensor->scale->shape;

    if (tensor->storage != STORAGE_INT8_IN_I32)
        return shape_elements(zero) == shape_elements(scale);
    return scale.rank == 2 && scale.dims[0] == tensor->rows &&
           shape_equal(zero, (struct shape){
                                 2, (uint64_t[]){ divide_up(tensor->rows, 4), scale.dims[1] } });
}

/* SGLang's INT8 is symmetric, with dynamic inputs. Its scales are [N, 1] unless the config gives a
 * block size, and with that layout the config may name no quantization at all. */
static bool is_sglang_int8(const struct assembly *assembly, const struct tensor *tensor,
                           const char *module)
{
    const struct dialect *dialect = assembly->dialect;
    struct shape scale = tensor->scale->shape;

    if ((dialect->name && !has_codes(dialect->scheme, CODE_INT8)) || tensor->zero_point ||
        shards_find(assembly->shards, module, ".weight_offset") ||
        shards_find(assembly->shards, module, ".input_scale"))
        return false;
    return dialect->block_count ||
           (ends_with(tensor->scale->name, "_scale") && scale.rank == tensor->shape.rank &&
            scale.rank >= 2 && scale.dims[scale.rank - 1] == 1 &&
            shape_elements(scale) == tensor->rows);
}

static int check_parts(const struct assembly *assembly, const struct tensor *tensor,
                       const char *module)
{
    const struct stored_tensor *data = tensor->data, *scale = tensor->scale;
    const struct stored_tensor *zero = tensor->zero_point;
    bool is_fp8 = data->dtype == DTYPE_E4M3 || data->dtype == DTYPE_E5M2;
    bool is_exponent = scale->dtype == DTYPE_E8M0 || scale->dtype == DTYPE_U8;

    if (!is_fp8 && tensor->storage != STORAGE_INT8_IN_I32 &&
        (is_exponent || data->dtype == DTYPE_U8))
        return unsupported(assembly, data, "holds 4-bit (FP4) values");
    if (!is_fp8 && !assembly->dialect->format && !is_sglang_int8(assembly, tensor, module))
        return unsupported(assembly, data,
                           "is INT8 outside the compressed-tensors, Ascend and SGLang formats");
    if (!is_plain_float(scale->dtype) && !is_exponent &&
        !(tensor->scale_divisor && scale->dtype == DTYPE_I64))
        return unsupported(assembly, scale, "is a scale of an unknown dtype");
    if (zero &&
        ((zero->dtype != data->dtype && !is_plain_float(zero->dtype)) || !zero_point_fits(tensor)))
        return unsupported(assembly, zero, "is a zero point in an unknown layout");
    return 0;
}

/* A static Ascend layer may lack weight_scale; deq_scale is that times input_scale. Its quant_bias
 * follows from the codes and the bias. */
static void attach_ascend_parts(struct assembly *assembly, struct tensor *tensor,
                                const char *module)
{
    const struct stored_tensor *deq_scale = claim(assembly, module, ".deq_scale");
    const struct stored_tensor *input_scale = shards_find(assembly->shards, module, ".input_scale");

    claim(assembly, module, ".quant_bias");
    tensor->zero_point = claim(assembly, module, ".weight_offset");
    if (!tensor->scale && deq_scale && input_scale) {
        tensor->scale = deq_scale;
        tensor->scale_divisor = input_scale;
    }
}

static int attach_scale(struct assembly *assembly, struct tensor *tensor)
{
    const struct stored_tensor *data = tensor->data;
    const char *leaf = last_part(data->name, '.');
    bool is_packed = text_is(leaf, "weight_packed");
    bool is_weight = leaf != data->name && (is_packed || text_is(leaf, "weight"));
    const char *stem =
        is_weight ? arena_copy(assembly->arena, data->name, leaf - 1 - data->name) : data->name;

    if ((is_packed && unpack_shape(assembly, tensor, stem)) ||
        find_scale(assembly, tensor, stem, is_weight ? scale_suffixes : parameter_scale_suffixes))
        return -1;
    if (!tensor->scale && is_weight && find_shared_scale(assembly, tensor, stem))
        return -1;
    if (is_ascend_format(assembly->dialect->format))
        attach_ascend_parts(assembly, tensor, stem);
    bool is_integer = data->dtype == DTYPE_I8 || data->dtype == DTYPE_U8;
    if (!tensor->scale && is_integer && !is_weight)
        return 0;
    if (!tensor->scale && is_integer && !assembly->dialect->name)
        return 0;
    if (!tensor->scale)
        return refuse(assembly->err,
                      "%s: tensor %s is %s but has no scale (%s_scale_inv or %s_scale); give the "
                      "whole model folder, or if this is all of it, " DECODE_REMEDY,
                      data->file->path, data->name, dtype_name(data->dtype), tensor->name,
                      tensor->name);
    if (!tensor->zero_point)
        tensor->zero_point = claim(assembly, tensor->name, "_zero_point");
    if (check_parts(assembly, tensor, stem))
        return -1;
    if (!is_packed)
        tensor->storage = STORAGE_BYTES;
    if (data->dtype != DTYPE_E5M2)
        tensor->code = data->dtype == DTYPE_E4M3 ? CODE_E4M3 : CODE_INT8;
    return scale_grid_fit(tensor, assembly->dialect, assembly->err);
}

static struct tensor plain_tensor(const struct stored_tensor *stored)
{
    struct shape shape = stored->shape;
    uint64_t cols = shape.rank ? shape.dims[shape.rank - 1] : 1;

    return (struct tensor){
        .name = stored->name,
        .shape = shape,
        .rows = shape_elements((struct shape){ MAX(shape.rank - 1, 0), shape.dims }),
        .cols = cols,
        .data = stored,
    };
}

static int decode_storage(struct assembly *assembly, struct tensor *tensor)
{
    const struct stored_tensor *stored = tensor->data;
    const char *leaf = last_part(stored->name, '.');

    bool is_ascend = is_ascend_format(assembly->dialect->format);

    if (is_ascend && matches_any(stored->name, shifted_norm_parts))
        return unsupported(assembly, stored,
                           "comes of asymmetric smoothing, whose shift no other format can hold");
    if (matches_any(leaf, foreign_parts) && !(is_ascend && text_is(leaf, "deq_scale")))
        return unsupported(assembly, stored, "belongs to a 4-bit or unknown quantization");
    if (matches_any(leaf, weight_parts) || matches_any(leaf, activation_scales))
        return 0;
    switch (stored->dtype) {
    case DTYPE_E4M3FNUZ:
    case DTYPE_E5M2FNUZ:
        return unsupported(assembly, stored, "is in AMD's FNUZ variant of FP8");
    case DTYPE_F4:
    case DTYPE_F6_E2M3:
    case DTYPE_F6_E3M2:
        return unsupported(assembly, stored, "holds 4-bit or 6-bit values");
    case DTYPE_E4M3:
    case DTYPE_E5M2:
    case DTYPE_I8:
    case DTYPE_U8:
        return attach_scale(assembly, tensor);
    default:
        return text_is(leaf, "weight_packed") ? attach_scale(assembly, tensor) : 0;
    }
}

/* Removes the tensors that are not parameters. */
static int keep_parameters(const struct assembly *assembly, tensor_list *tensors, bool is_quantized)
{
    size_t kept = 0;
    int status = 0;

    for (size_t i = 0; i < tensors->count; i++) {
        const struct stored_tensor *stored = tensors->items[i].data;
        const char *leaf = last_part(stored->name, '.');
        if (assembly->claimed[i] || (is_quantized && matches_any(leaf, activation_scales)))
            continue;
        if (matches_any(leaf, weight_parts) || stored->dtype == DTYPE_E8M0)
            status = refuse(
                assembly->err,
                "%s: %s has no FP8 or INT8 weight to belong to: the weight is missing, "
                "or was cast to float with or without it; give the whole model folder, as it "
                "was before any cast",
                stored->file->path, stored->name);
        tensors->items[kept++] = tensors->items[i];
    }
    tensors->count = kept;
    return status;
}

int tensors_assemble(tensor_list *tensors, const struct shard_set *shards,
                     const struct dialect *dialect, struct arena *arena, struct error *err)
{
    size_t count = shards->tensors.count;
    struct assembly assembly = { shards, dialect, arena, allocate(count, sizeof(bool)), err };
    bool is_quantized = dialect->name != NULL;
    int status = 0;

    for (size_t i = 0; i < count; i++) {
        struct tensor *tensor = array_push(tensors, plain_tensor(&shards->tensors.items[i]));
        status |= decode_storage(&assembly, tensor);
        is_quantized |= tensor->scale != NULL;
    }
    if (!status)
        status = keep_parameters(&assembly, tensors, is_quantized);
    free(assembly.claimed);
    return status;
}
