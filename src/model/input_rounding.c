#include "src/model/input_rounding.h"

#include <math.h>

static int read_static_grid(struct input_rounding *rounding, const struct linear *linear,
                            const struct checkpoint *checkpoint, struct error *err)
{
    bool is_ascend = is_ascend_format(checkpoint->dialect.format);
    const char *zero_leaf = is_ascend ? ".input_offset" : ".input_zero_point";
    const struct stored_tensor *scale =
        shards_find(&checkpoint->shards, linear->name, ".input_scale");
    const struct stored_tensor *zero = shards_find(&checkpoint->shards, linear->name, zero_leaf);

    if (!scale || (!zero && rounding->encoding.has_zero))
        return refuse(err,
                      "%s: %s is described as static, but lacks its %s; quantize the model again",
                      checkpoint->path, linear->name, scale ? zero_leaf + 1 : "input_scale");
    if (read_number(scale, &rounding->grid.scale, err) ||
        (zero && read_number(zero, &rounding->grid.zero_point, err)))
        return -1;
    if (!(isfinite(rounding->grid.scale) && rounding->grid.scale > 0 &&
          rounding->grid.zero_point >= INT8_MIN && rounding->grid.zero_point <= INT8_MAX))
        return refuse(
            err, "%s: %s has an input scale of %g and a zero point of %g; quantize the model again",
            scale->file->path, linear->name, rounding->grid.scale, rounding->grid.zero_point);
    return 0;
}

int input_rounding_read(struct input_rounding *rounding, const struct linear *linear,
                        const struct checkpoint *checkpoint, struct error *err)
{
    *rounding = (struct input_rounding){ 0 };
    if (!linear->tensor->scale || linear->role == ROLE_EMBEDDING)
        return 0;
    if (!checkpoint->dialect.format) {
        /* SGLang scales an input for each token, and for each block of the weight's columns. */
        if (linear->tensor->data->dtype == DTYPE_I8 && !linear->tensor->packing)
            rounding->encoding =
                (struct encoding){ CODE_INT8, .block = { 1, linear->tensor->grid.block.cols } };
        return 0;
    }

    struct claim claim = dialect_claim(&checkpoint->dialect, linear->name);
    if (!claim.scheme)
        return refuse(err,
                      "%s: %s is quantized, but is not described so; `requant verify` lists all "
                      "such problems",
                      checkpoint->dialect.path, linear->name);
    if (is_weight_only(claim.scheme))
        return 0;
    rounding->encoding = claim.inputs;
    rounding->is_static = claim.is_static;
    return claim.is_static ? read_static_grid(rounding, linear, checkpoint, err) : 0;
}

void round_input(const struct input_rounding *rounding, float *x, size_t n)
{
    const struct encoding *encoding = &rounding->encoding;
    size_t group = group_width(encoding, n);

    for (size_t at = 0; at < n; at += group) {
        size_t count = MIN(group, n - at);
        struct affine grid = rounding->is_static
                                 ? rounding->grid
                                 : grid_for(encoding, range_of(x + at, NULL, count), PRECISION_F32);
        round_to_grid(encoding->code, x + at, count, grid);
    }
}

bool same_rounding(const struct input_rounding *a, const struct input_rounding *b)
{
    return a->encoding.code == b->encoding.code && a->encoding.has_zero == b->encoding.has_zero &&
           a->encoding.block.cols == b->encoding.block.cols && a->is_static == b->is_static &&
           a->grid.scale == b->grid.scale && a->grid.zero_point == b->grid.zero_point;
}
