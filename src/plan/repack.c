#include "src/plan/repack.h"

#include "quant/scales.h"

static bool is_int8(const struct tensor *tensor)
{
    return tensor->scale && (tensor->data->dtype == DTYPE_I8 || tensor->is_packed);
}

bool has_row_codes(const struct tensor *tensor)
{
    return is_int8(tensor) && tensor->grid.cols == 1;
}

bool is_int8_source(const struct checkpoint *source)
{
    for (size_t i = 0; i < source->tensors.count; i++)
        if (is_int8(&source->tensors.items[i]))
            return true;
    return false;
}

bool has_static_layers(const struct checkpoint *source)
{
    for (size_t i = 0; i < source->shards.tensors.count; i++)
        if (ends_with(source->shards.tensors.items[i].name, ".input_scale"))
            return is_int8_source(source);
    return false;
}

int repack_layer(const struct plan *plan, const struct layer *layer, struct error *err)
{
    struct decision *decision = decision_of(plan, layer);
    struct input_rounding rounding;

    if (!layer->tensor->scale || layer->role != ROLE_PROJECTION) {
        decision->scheme = SCHEME_FLOAT;
        return 0;
    }
    if (activations_describe(&rounding, layer, plan->source, err))
        return -1;
    bool is_static = rounding.type == INPUT_INT8 && rounding.is_static;
    if (is_static)
        decision->input_grid =
            (struct affine){ symmetric_scale(rounding.grid.scale, 1, precision_of(plan)),
                             rounding.grid.zero_point };
    if (!plan->options->has_scheme)
        decision->scheme = is_static                      ? SCHEME_W8A8_STATIC
                           : rounding.type == INPUT_FLOAT ? SCHEME_W8A16
                                                          : SCHEME_W8A8;
    return 0;
}
