/* The format of vLLM, SGLang and transformers. */
#include <string.h>

#include "formats/dialects/compressed_tensors.h"
#include "src/plan/format.h"
#include "src/plan/name_patterns.h"

/* Four codes fill an I32, each 128 above its value. */
static void pack_int8(uint8_t *codes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        codes[i] += 128;
    memset(codes + count, 0, round_up(count, 4) - count);
}

static void add_linear(struct plan *plan, const struct linear *linear, const struct scheme *scheme)
{
    struct arena *arena = &plan->arena;

    if (is_weight_only(scheme))
        format_add_codes(plan, linear, "weight_packed", DTYPE_I32)->pack = pack_int8;
    else
        format_add_codes(plan, linear, "weight",
                         has_codes(scheme, CODE_E4M3) ? DTYPE_E4M3 : DTYPE_I8);
    format_add_scales(plan, linear, "weight_scale", plan->dtype);
    if (is_weight_only(scheme))
        format_add_companion(plan, linear, "weight_shape", RECIPE_BYTES, DTYPE_I64, SHAPE(arena, 2))
            ->bytes = SHAPE(arena, linear->rows, linear->cols).dims;
    if (is_static(scheme)) {
        struct affine grid = plan_linear(plan, linear->name)->input_grid;
        format_add_number(plan, linear, "input_scale", plan->dtype, grid.scale);
        if (target_takes_zero_points(&plan->options->target))
            format_add_number(plan, linear, "input_zero_point", DTYPE_I8, grid.zero_point);
    }
}

static void describe(struct plan *plan, json_object *config)
{
    json_object *rules = compressed_tensors_begin(config);
    bool has_zero_points = target_takes_zero_points(&plan->options->target);
    bool is_used[MAX_SCHEMES] = { false };
    size_t groups = 0;

    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct scheme *scheme = plan->linears[i].scheme;
        groups += scheme && !is_used[scheme_number(scheme)];
        is_used[scheme_number(scheme)] = true;
    }
    /* With several groups none may target the class: vLLM would take that for a fused layer
     * before it looked for the layer's parts. */
    for (const struct scheme *scheme = schemes; scheme->name; scheme++) {
        json_object *targets = is_used[scheme_number(scheme)]
                                   ? compressed_tensors_add_group(rules, scheme, has_zero_points)
                                   : NULL;
        if (targets && groups > 1)
            add_name_patterns(targets, plan, scheme);
        else if (targets)
            json_object_array_add(targets, json_object_new_string("Linear"));
    }
    /* A tied head is a Linear with no tensor of its own. */
    json_object *ignore = json_set_array(rules, "ignore");
    json_object_array_add(ignore, json_object_new_string("lm_head"));
    add_name_patterns(ignore, plan, NULL);
}

const struct output_format compressed_tensors_format = {
    .name = "compressed-tensors",
    .add_linear = add_linear,
    .describe = describe,
};
