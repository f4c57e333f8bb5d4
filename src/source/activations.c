#include "src/source/activations.h"

#include <float.h>

#include "quant/floats.h"

static int read_static_grid(struct input_rounding *rounding, const struct layer *layer,
                            const struct checkpoint *checkpoint, struct error *err)
{
    bool is_ascend = checkpoint->dialect.format != FORMAT_COMPRESSED_TENSORS;
    const char *zero_leaf = is_ascend ? ".input_offset" : ".input_zero_point";
    const struct stored_tensor *scale =
        shards_find(&checkpoint->shards, layer->name, ".input_scale");
    const struct stored_tensor *zero = shards_find(&checkpoint->shards, layer->name, zero_leaf);

    if (!scale || (!zero && !rounding->is_symmetric))
        return refuse(err,
                      "%s: %s is described as static, but lacks its %s; quantize the model again",
                      checkpoint->path, layer->name, scale ? zero_leaf + 1 : "input_scale");
    if (read_number(scale, &rounding->grid.scale, err) ||
        (zero && read_number(zero, &rounding->grid.zero_point, err)))
        return -1;
    if (!(isfinite(rounding->grid.scale) && rounding->grid.scale > 0 &&
          rounding->grid.zero_point >= INT8_MIN && rounding->grid.zero_point <= INT8_MAX))
        return refuse(
            err, "%s: %s has an input scale of %g and a zero point of %g; quantize the model again",
            scale->file->path, layer->name, rounding->grid.scale, rounding->grid.zero_point);
    return 0;
}

/* SGLang scales an input for each token, and for each block of the weight's columns. */
static struct input_rounding sglang_rounding(const struct layer *layer)
{
    return (struct input_rounding){ .type = INPUT_INT8,
                                    .is_symmetric = true,
                                    .group = layer->tensor->grid.block.cols };
}

int activations_describe(struct input_rounding *rounding, const struct layer *layer,
                         const struct checkpoint *checkpoint, struct error *err)
{
    *rounding = (struct input_rounding){ INPUT_FLOAT };
    if (!layer->tensor->scale || layer->role == ROLE_EMBEDDING)
        return 0;
    if (!checkpoint->dialect.format) {
        if (layer->tensor->data->dtype == DTYPE_I8)
            *rounding = sglang_rounding(layer);
        return 0;
    }

    struct claim claim = dialect_claim(&checkpoint->dialect, layer->name);
    if (claim.scheme == SCHEME_FLOAT)
        return refuse(err,
                      "%s: %s is quantized, but is not described so; `requant verify` lists all "
                      "such problems",
                      checkpoint->dialect.path, layer->name);
    if (claim.scheme == SCHEME_W8A16)
        return 0;
    *rounding = (struct input_rounding){
        .type = claim.scheme == SCHEME_FP8 ? INPUT_E4M3 : INPUT_INT8,
        .is_static = claim.is_static,
        .is_symmetric = !claim.is_asymmetric,
        .group = claim.input_group ? claim.input_group : layer->cols,
    };
    return claim.is_static ? read_static_grid(rounding, layer, checkpoint, err) : 0;
}

static struct affine dynamic_grid(const struct input_rounding *rounding, struct range range)
{
    if (rounding->type == INPUT_E4M3)
        return (struct affine){ fmaxf(range_magnitude(range) / E4M3_LARGEST, FLT_MIN), 0 };
    return rounding->is_symmetric ? symmetric_grid(range) : asymmetric_grid(range);
}

void activations_round(const struct input_rounding *rounding, float *x, size_t n)
{
    for (size_t at = 0; at < n && rounding->type != INPUT_FLOAT; at += rounding->group) {
        size_t count = MIN(rounding->group, n - at);
        struct affine grid = rounding->is_static
                                 ? rounding->grid
                                 : dynamic_grid(rounding, range_of(x + at, NULL, count));
        if (rounding->type == INPUT_INT8)
            round_to_int8(x + at, count, grid);
        else
            round_to_e4m3(x + at, count, grid.scale);
    }
}

bool same_rounding(const struct input_rounding *a, const struct input_rounding *b)
{
    return a->type == b->type && a->is_static == b->is_static &&
           a->is_symmetric == b->is_symmetric && a->group == b->group &&
           a->grid.scale == b->grid.scale && a->grid.zero_point == b->grid.zero_point;
}
