#include "formats/dialects/pairing.h"

#include <stdlib.h>
#include <string.h>

#include "formats/dialects/fp4.h"
#include "formats/dialects/scale_grid.h"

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

/* Parts of encodings that are not read, or that the checkpoint's config does not name. */
static const char *const foreign_parts[] = { "qweight",
                                             "qzeros",
                                             "g_idx",
                                             "weight_packed",
                                             "weight_scale_second",
                                             "svdquant_lora_[ab]",
                                             "weight_g_idx",
                                             "weight_scale_2",
                                             "weight_global_scale",
                                             "pre_quant_scale",
                                             "*_proj_blocks",
                                             "absmax",
                                             "SCB",
                                             "deq_scale",
                                             NULL };

/* Parts that mean nothing unless a quantized weight claims them. */
static const char *const weight_parts[] = { "weight_scale_inv",  "weight_scale",
                                            "qscale_weight",     "*_proj_scale_inv",
                                            "weight_zero_point", NULL };

const struct stored_tensor *take_part(struct pairing *pairing, const char *stem, const char *suffix)
{
    const struct stored_tensor *part = shards_find(pairing->shards, stem, suffix);

    if (part)
        pairing->is_part[part - pairing->shards->tensors.items] = true;
    return part;
}

int unsupported_tensor(const struct pairing *pairing, const struct stored_tensor *stored,
                       const char *what)
{
    return unsupported_input(pairing->err,
                             "%s: tensor %s (%s) %s, which is not supported; " DECODE_REMEDY,
                             stored->file->path, stored->name, dtype_name(stored->dtype), what);
}

static bool is_fp8(enum dtype dtype)
{
    return dtype == DTYPE_E4M3 || dtype == DTYPE_E5M2;
}

int holds_byte_codes(const struct pairing *pairing, const struct stored_tensor *stored)
{
    const char *leaf = last_part(stored->name, '.');

    if (matches_any(leaf, foreign_parts) || matches_any(leaf, weight_parts) ||
        matches_any(leaf, activation_scales))
        return false;
    switch (stored->dtype) {
    case DTYPE_E4M3FNUZ:
    case DTYPE_E5M2FNUZ:
        return unsupported_tensor(pairing, stored, "is in AMD's FNUZ variant of FP8");
    case DTYPE_F4:
    case DTYPE_F6_E2M3:
    case DTYPE_F6_E3M2:
        return unsupported_tensor(pairing, stored, "holds 4-bit or 6-bit values");
    default:
        return is_fp8(stored->dtype) || stored->dtype == DTYPE_I8 || stored->dtype == DTYPE_U8;
    }
}

static bool is_weight(const struct tensor *tensor)
{
    return ends_with(tensor->name, ".weight");
}

struct stem stem_of(const struct tensor *tensor)
{
    size_t length = strlen(tensor->name) - (is_weight(tensor) ? strlen(".weight") : 0);
    struct stem stem;

    snprintf(stem.text, sizeof stem.text, "%.*s", (int)length, tensor->name);
    return stem;
}

/* A table too large for one shard is stored as X.shard_0.weight, X.shard_1.weight and so on. The
 * pieces share the one number in X.weight_scale. */
static int take_shared_scale(struct pairing *pairing, struct tensor *tensor, const char *module)
{
    const char *piece = last_part(module, '.');

    if (piece == module || !matches_any(piece, LIST("shard_[0-9]*")))
        return 0;
    tensor->scale =
        take_part(pairing, arena_copy(pairing->arena, module, piece - module), "weight_scale");
    if (tensor->scale && shape_elements(tensor->scale->shape) != 1)
        return unsupported_tensor(pairing, tensor->scale,
                                  "is shared by pieces but is not one number");
    return 0;
}

int take_scale(struct pairing *pairing, struct tensor *tensor)
{
    const char *const *suffixes = is_weight(tensor) ? scale_suffixes : parameter_scale_suffixes;
    struct stem stem = stem_of(tensor);

    for (; *suffixes; suffixes++) {
        const struct stored_tensor *scale = take_part(pairing, stem.text, *suffixes);
        if (scale && tensor->scale)
            return refuse(
                pairing->err,
                "%s: %s has two scales, %s and %s; remove the one that its loader does not use",
                scale->file->path, tensor->name, tensor->scale->name, scale->name);
        if (scale)
            tensor->scale = scale;
    }
    return !tensor->scale && is_weight(tensor) ? take_shared_scale(pairing, tensor, stem.text) : 0;
}

static int check_parts(const struct pairing *pairing, const struct tensor *tensor, bool takes_int8)
{
    const struct stored_tensor *data = tensor->data, *scale = tensor->scale;
    const struct stored_tensor *zero = tensor->zero_point;

    if (data->dtype == DTYPE_U8 || (data->dtype == DTYPE_I8 && is_exponent(scale->dtype)))
        return unsupported_tensor(pairing, data,
                                  "may hold 4-bit values that the config does not announce");
    if (!is_fp8(data->dtype) && !takes_int8)
        return unsupported_tensor(
            pairing, data, "is INT8 outside the compressed-tensors, Ascend and SGLang formats");
    if (!is_plain_float(scale->dtype) && !is_exponent(scale->dtype) &&
        !(tensor->scale_divisor && scale->dtype == DTYPE_I64))
        return unsupported_tensor(pairing, scale, "is a scale of an unknown dtype");
    if (!zero)
        return 0;
    /* Only its dialect knows the shape of a packed one. */
    bool fits = tensor->storage != STORAGE_BYTES ||
                shape_elements(zero->shape) == shape_elements(scale->shape);
    if (!fits || (zero->dtype != data->dtype && !is_plain_float(zero->dtype)))
        return unsupported_tensor(pairing, zero, UNKNOWN_ZERO_POINT);
    return 0;
}

int finish_byte_codes(struct pairing *pairing, struct tensor *tensor, bool takes_int8)
{
    const struct stored_tensor *data = tensor->data;
    bool is_integer = data->dtype == DTYPE_I8 || data->dtype == DTYPE_U8;

    if (!tensor->scale && is_integer && !(is_weight(tensor) && pairing->dialect->name))
        return 0;
    if (!tensor->scale)
        return refuse(pairing->err,
                      "%s: tensor %s is %s but has no scale (%s_scale_inv or %s_scale); give the "
                      "whole model folder, or if this is all of it, " DECODE_REMEDY,
                      data->file->path, data->name, dtype_name(data->dtype), tensor->name,
                      tensor->name);
    if (!tensor->zero_point)
        tensor->zero_point = take_part(pairing, tensor->name, "_zero_point");
    if (tensor->storage == STORAGE_PLAIN)
        tensor->storage = STORAGE_BYTES;
    if (data->dtype != DTYPE_E5M2)
        tensor->code = data->dtype == DTYPE_E4M3 ? CODE_E4M3 : CODE_INT8;
    return check_parts(pairing, tensor, takes_int8);
}

/* SGLang's INT8 is symmetric, with dynamic inputs. Its scales are [N, 1] unless the config gives a
 * block size, and with that layout the config may name no quantization at all. */
static bool is_sglang_int8(const struct pairing *pairing, const struct tensor *tensor)
{
    const struct dialect *dialect = pairing->dialect;

    if (!tensor->scale || (dialect->name && !has_codes(dialect->scheme, CODE_INT8)))
        return false;
    struct stem stem = stem_of(tensor);
    struct shape scale = tensor->scale->shape;

    if (shards_find(pairing->shards, tensor->name, "_zero_point") ||
        shards_find(pairing->shards, stem.text, ".weight_offset") ||
        shards_find(pairing->shards, stem.text, ".input_scale"))
        return false;
    return dialect->block_count ||
           (ends_with(tensor->scale->name, "_scale") && scale.rank == tensor->shape.rank &&
            scale.rank >= 2 && scale.dims[scale.rank - 1] == 1 &&
            shape_elements(scale) == tensor->rows);
}

/* DeepSeek V4 calls the bytes I8. Its experts are FP4 unless the config says otherwise. */
static bool holds_fp4(const struct pairing *pairing, const struct tensor *tensor)
{
    const struct dialect *dialect = pairing->dialect;
    enum dtype dtype = tensor->data->dtype;

    return tensor->scale && (dialect->has_packed_codes || dialect->kind == &fp8_dialect) &&
           (dtype == DTYPE_U8 || (dtype == DTYPE_I8 && is_exponent(tensor->scale->dtype)));
}

int pair_usually(struct pairing *pairing, struct tensor *tensor)
{
    int is_coded = holds_byte_codes(pairing, tensor->data);

    if (is_coded <= 0)
        return is_coded;
    if (take_scale(pairing, tensor))
        return -1;
    if (holds_fp4(pairing, tensor))
        return pair_fp4(pairing, tensor);
    return finish_byte_codes(pairing, tensor, is_sglang_int8(pairing, tensor));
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

static int pair_tensor(struct pairing *pairing, struct tensor *tensor)
{
    const struct dialect_kind *kind = pairing->dialect->kind;

    if (kind && kind->pair ? kind->pair(pairing, tensor) : pair_usually(pairing, tensor))
        return -1;
    if (!tensor->scale || tensor->grid.cols)
        return 0;
    return scale_grid_fit(tensor, pairing->dialect, pairing->err);
}

static int refuse_foreign_parts(const struct pairing *pairing, const tensor_list *tensors)
{
    int status = 0;

    for (size_t i = 0; i < tensors->count; i++) {
        const struct tensor *tensor = &tensors->items[i];
        if (!pairing->is_part[i] && !tensor->scale &&
            matches_any(last_part(tensor->name, '.'), foreign_parts))
            status = unsupported_tensor(pairing, tensor->data,
                                        "belongs to no quantization that the config announces");
    }
    return status;
}

/* Removes the tensors that are not parameters. */
static int keep_parameters(const struct pairing *pairing, tensor_list *tensors, bool is_quantized)
{
    size_t kept = 0;
    int status = 0;

    for (size_t i = 0; i < tensors->count; i++) {
        const struct stored_tensor *stored = tensors->items[i].data;
        const char *leaf = last_part(stored->name, '.');
        if (pairing->is_part[i] || (is_quantized && matches_any(leaf, activation_scales)))
            continue;
        if (matches_any(leaf, weight_parts) || stored->dtype == DTYPE_E8M0)
            status = refuse(
                pairing->err,
                "%s: %s has no FP8 or INT8 weight to belong to: the weight is missing, "
                "or was cast to float with or without it; give the whole model folder, as it "
                "was before any cast",
                stored->file->path, stored->name);
        tensors->items[kept++] = tensors->items[i];
    }
    tensors->count = kept;
    return status;
}

int pair_tensors(tensor_list *tensors, const struct shard_set *shards,
                 const struct dialect *dialect, struct arena *arena, struct error *err)
{
    size_t count = shards->tensors.count;
    struct pairing pairing = { shards, dialect, arena, allocate(count, sizeof(bool)), err };
    bool is_quantized = dialect->name != NULL;
    int status = 0;

    for (size_t i = 0; i < count; i++) {
        struct tensor *tensor = array_push(tensors, plain_tensor(&shards->tensors.items[i]));
        status |= pair_tensor(&pairing, tensor);
        is_quantized |= tensor->scale != NULL;
    }
    if (!status)
        status = refuse_foreign_parts(&pairing, tensors);
    if (!status)
        status = keep_parameters(&pairing, tensors, is_quantized);
    free(pairing.is_part);
    return status;
}
