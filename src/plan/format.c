#include "src/plan/format.h"

const struct output_format *const output_formats[FORMAT_COUNT] = {
    [FORMAT_NONE] = &(const struct output_format){ 0 },
    [FORMAT_COMPRESSED_TENSORS] = &compressed_tensors_format,
    [FORMAT_ASCEND] = &ascend_format,
    [FORMAT_ASCEND_LEGACY] = &ascend_legacy_format,
};

const char *format_name(enum format format)
{
    return output_formats[format]->name;
}

struct piece *format_add_companion(struct plan *plan, const struct planned_linear *planned,
                                   const char *leaf, enum recipe recipe, enum dtype dtype,
                                   struct shape shape)
{
    struct piece piece = { .name = arena_printf(&plan->arena, "%s.%s", planned->linear->name, leaf),
                           .dtype = dtype,
                           .shape = shape,
                           .recipe = recipe,
                           .is_companion = true,
                           .tensor = planned->linear->tensor,
                           .first_row = planned->linear->first_row };

    plan_choose_values(plan, &piece, weight_name_of(planned->linear->name).text);
    return array_push(&plan->tensors, piece);
}

struct piece *format_add_encoded(struct plan *plan, const struct planned_linear *planned,
                                 const char *leaf, enum recipe recipe, enum dtype dtype,
                                 uint64_t cols)
{
    struct piece *piece = format_add_companion(plan, planned, leaf, recipe, dtype,
                                               SHAPE(&plan->arena, planned->linear->rows, cols));

    piece->encoding = &planned->scheme->weights;
    if (is_sparse(planned->scheme) && piece->tensor == planned->linear->tensor)
        piece->keeps_codes = false;
    piece->fold = is_by_product(recipe) ? NULL : fold_of(planned);
    return piece;
}

struct piece *format_add_codes(struct plan *plan, const struct planned_linear *planned,
                               const char *leaf, enum dtype dtype)
{
    unsigned bits = code_traits[planned->scheme->weights.code].bits;
    struct piece *codes =
        format_add_encoded(plan, planned, leaf, RECIPE_QUANTIZE, dtype,
                           divide_up(planned->linear->cols * bits, dtype_bits(dtype)));

    codes->is_companion = false;
    codes->is_read_again = has_groups(planned->scheme);
    return codes;
}

struct shape format_add_scales(struct plan *plan, const struct planned_linear *planned,
                               const char *leaf, enum dtype dtype)
{
    uint64_t group = planned->scheme->weights.block.cols;

    if (!group)
        return format_add_encoded(plan, planned, leaf, RECIPE_ROW_SCALES, dtype, 1)->shape;
    return format_add_encoded(plan, planned, leaf, RECIPE_GROUP_SCALES, dtype,
                              divide_up(planned->linear->cols, group))
        ->shape;
}

void format_add_number(struct plan *plan, const struct planned_linear *planned, const char *leaf,
                       enum dtype dtype, float value)
{
    int8_t *bytes = arena_allocate(&plan->arena, 1, sizeof value);

    if (dtype == DTYPE_I8)
        *bytes = (int8_t)value;
    else
        narrow(&kernels_c, dtype, bytes, &value, 1);
    format_add_companion(plan, planned, leaf, RECIPE_BYTES, dtype, SHAPE(&plan->arena, 1))->bytes =
        bytes;
}

void format_add_beside(struct plan *plan, const struct planned_linear *planned, const char *name,
                       const float *values, size_t count)
{
    void *bytes = arena_allocate(&plan->arena, count, dtype_bytes(plan->dtype));
    struct piece *piece = format_add_companion(plan, planned, name, RECIPE_BYTES, plan->dtype,
                                               SHAPE(&plan->arena, count));

    narrow(&kernels_c, plan->dtype, bytes, values, count);
    piece->bytes = bytes;
    piece->name = sibling_of(planned->linear->name, name, &plan->arena);
}

bool carries_settings(const struct plan *plan)
{
    return is_ascend_format(plan->source->dialect.format) &&
           is_ascend_format(plan->options->format) && !plan->unties_head;
}

void expect_part(const struct folder_view *view, const struct stored_linear *linear,
                 const char *suffix, struct shape shape, unsigned dtypes)
{
    const struct stored_tensor *part = shards_find(view->stored, linear->name, suffix);

    if (!part)
        problem(view->findings, "%s%s is missing, though the layer is described as %s" REQUANTIZE,
                linear->name, suffix, scheme_name(linear->claim.scheme));
    else if (shape.rank >= 0 && !shape_equal(part->shape, shape))
        problem(view->findings,
                "%s has shape %s, and loaders demand %s; reshape it, or quantize the model again",
                part->name, shape_text(part->shape).text, shape_text(shape).text);
    else if (!(dtypes & DTYPE_BIT(part->dtype)))
        problem(view->findings, "%s is %s, and loaders would misread that as %s" REQUANTIZE,
                part->name, dtype_name(part->dtype), dtype_name(__builtin_ctz(dtypes)));
}
