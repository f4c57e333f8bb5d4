#include "src/plan/format.h"

static const struct output_format *const output_formats[FORMAT_COUNT] = {
    [FORMAT_NONE] = &(const struct output_format){ 0 },
    [FORMAT_COMPRESSED_TENSORS] = &compressed_tensors_format,
    [FORMAT_ASCEND] = &ascend_format,
    [FORMAT_ASCEND_LEGACY] = &ascend_legacy_format,
};

const char *format_name(enum format format)
{
    return output_formats[format]->name;
}

const struct output_format *format_of(const struct plan *plan)
{
    return output_formats[plan->options->format];
}

struct piece *format_add_companion(struct plan *plan, const struct linear *linear, const char *leaf,
                                   enum recipe recipe, enum dtype dtype, struct shape shape)
{
    return array_push(&plan->tensors, (struct piece){ .name = arena_printf(&plan->arena, "%s.%s",
                                                                           linear->name, leaf),
                                                      .dtype = dtype,
                                                      .shape = shape,
                                                      .recipe = recipe,
                                                      .is_companion = true,
                                                      .tensor = linear->tensor,
                                                      .first_row = linear->first_row });
}

static struct piece *add_encoded(struct plan *plan, const struct linear *linear, const char *leaf,
                                 enum recipe recipe, enum dtype dtype, uint64_t cols)
{
    struct piece *piece = format_add_companion(plan, linear, leaf, recipe, dtype,
                                               SHAPE(&plan->arena, linear->rows, cols));

    piece->encoding = &plan_linear(plan, linear->name)->scheme->weights;
    piece->keeps_codes = plan->policy->is_repack;
    piece->fold = is_by_product(recipe) ? NULL : fold_of(plan_linear(plan, linear->name));
    return piece;
}

struct piece *format_add_codes(struct plan *plan, const struct linear *linear, const char *leaf,
                               enum dtype dtype)
{
    unsigned bits = code_traits[plan_linear(plan, linear->name)->scheme->weights.code].bits;
    struct piece *codes = add_encoded(plan, linear, leaf, RECIPE_QUANTIZE, dtype,
                                      divide_up(linear->cols * bits, dtype_bits(dtype)));

    codes->is_companion = false;
    return codes;
}

struct shape format_add_scales(struct plan *plan, const struct linear *linear, const char *leaf,
                               enum dtype dtype)
{
    uint64_t group = plan_linear(plan, linear->name)->scheme->weights.block.cols;

    if (!group)
        return add_encoded(plan, linear, leaf, RECIPE_ROW_SCALES, dtype, 1)->shape;
    return add_encoded(plan, linear, leaf, RECIPE_GROUP_SCALES, dtype,
                       divide_up(linear->cols, group))
        ->shape;
}

void format_add_number(struct plan *plan, const struct linear *linear, const char *leaf,
                       enum dtype dtype, float value)
{
    int8_t *bytes = arena_allocate(&plan->arena, 1, sizeof value);

    if (dtype == DTYPE_I8)
        *bytes = (int8_t)value;
    else
        narrow(&kernels_c, dtype, bytes, &value, 1);
    format_add_companion(plan, linear, leaf, RECIPE_BYTES, dtype, SHAPE(&plan->arena, 1))->bytes =
        bytes;
}
