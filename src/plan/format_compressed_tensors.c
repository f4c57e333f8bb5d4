/* The format of vLLM, SGLang and transformers. */
#include "formats/compressed_tensors.h"
#include "src/plan/format.h"
#include "src/plan/name_patterns.h"

static void add_layer(struct plan *plan, const struct layer *layer, enum scheme scheme)
{
    struct arena *arena = &plan->arena;

    if (scheme == SCHEME_W8A16)
        format_add_codes(plan, layer, "weight_packed", DTYPE_I32);
    else
        format_add_codes(plan, layer, "weight", scheme == SCHEME_FP8 ? DTYPE_E4M3 : DTYPE_I8);
    format_add_companion(plan, layer, "weight_scale", RECIPE_ROW_SCALES, plan->dtype,
                         SHAPE(arena, layer->rows, 1));
    if (scheme == SCHEME_W8A16)
        format_add_companion(plan, layer, "weight_shape", RECIPE_BYTES, DTYPE_I64, SHAPE(arena, 2))
            ->bytes = SHAPE(arena, layer->rows, layer->cols).dims;
    if (scheme == SCHEME_W8A8_STATIC) {
        struct affine grid = decision_of(plan, layer)->input_grid;
        format_add_number(plan, layer, "input_scale", plan->dtype, grid.scale);
        if (target_takes_zero_points(&plan->options->target))
            format_add_number(plan, layer, "input_zero_point", DTYPE_I8, grid.zero_point);
    }
}

static void describe(struct plan *plan, json_object *config)
{
    json_object *rules = compressed_tensors_begin(config);
    bool has_zero_points = target_takes_zero_points(&plan->options->target);
    bool is_used[SCHEME_COUNT] = { false };
    size_t groups = 0;

    for (size_t i = 0; i < plan->layers.all.count; i++) {
        enum scheme scheme = plan->decisions[i].scheme;
        groups += scheme != SCHEME_FLOAT && !is_used[scheme];
        is_used[scheme] = true;
    }
    /* With several groups none may target the class: vLLM would take that for a fused layer
     * before it looked for the layer's parts. */
    for (enum scheme scheme = SCHEME_FLOAT + 1; scheme < SCHEME_COUNT; scheme++) {
        json_object *targets =
            is_used[scheme] ? compressed_tensors_add_group(rules, scheme, has_zero_points) : NULL;
        if (targets && groups > 1)
            add_name_patterns(targets, plan, scheme);
        else if (targets)
            json_object_array_add(targets, json_object_new_string("Linear"));
    }
    /* A tied head is a Linear with no tensor of its own. */
    json_object *ignore = json_set_array(rules, "ignore");
    json_object_array_add(ignore, json_object_new_string("lm_head"));
    add_name_patterns(ignore, plan, SCHEME_FLOAT);
}

const struct output_format compressed_tensors_format = {
    .name = "compressed-tensors",
    .add_layer = add_layer,
    .describe = describe,
};
