#include "src/plan/repack.h"

#include "formats/ascend.h"
#include "quant/encoding.h"

static bool is_int8(const struct tensor *tensor)
{
    return tensor->code == CODE_INT8;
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

static const struct scheme *scheme_in_source(const struct linear *linear,
                                             const struct input_rounding *rounding)
{
    if (!is_int8(linear->tensor))
        return scheme_with(CODE_E4M3, CODE_E4M3, false);
    return scheme_with(CODE_INT8, rounding->encoding.code ? CODE_INT8 : CODE_FLOAT,
                       rounding->is_static);
}

static struct affine carried_grid(const struct plan *plan, struct affine grid)
{
    struct range covered = { (INT8_MIN - grid.zero_point) * grid.scale,
                             (INT8_MAX - grid.zero_point) * grid.scale };

    if (grid.zero_point != 0 && !target_takes_zero_points(&plan->options->target))
        return input_grid_for(plan, covered);
    return (struct affine){ symmetric_scale(grid.scale, 1, precision_of(plan)), grid.zero_point };
}

int repack_linear(const struct plan *plan, const struct linear *linear, struct error *err)
{
    struct decision *decision = decision_of(plan, linear);
    struct input_rounding rounding;

    if (!linear->tensor->scale || linear->role != ROLE_PROJECTION) {
        decision->scheme = NULL;
        return 0;
    }
    if (activations_describe(&rounding, linear, plan->source, err))
        return -1;
    if (rounding.encoding.code == CODE_INT8 && rounding.is_static)
        decision->input_grid = carried_grid(plan, rounding.grid);
    if (!plan->options->has_scheme)
        decision->scheme = scheme_in_source(linear, &rounding);
    return 0;
}

/* The Ascend formats store a weight_offset whether or not it is all zeros. */
static bool keeps_codes(const struct plan *plan, const struct linear *linear,
                        const struct scheme *scheme)
{
    return has_codes_like(linear->tensor, &scheme->weights) &&
           (!linear->tensor->zero_point || is_ascend_format(plan->source->dialect.format));
}

static void report_codes(const struct plan *plan, struct reporter *reporter)
{
    struct name_list rounded = { 0 }, widened = { 0 };
    size_t kept = 0;

    for (size_t i = 0; i < plan->linears.all.count; i++) {
        const struct linear *linear = &plan->linears.all.items[i];
        const struct scheme *scheme = plan->decisions[i].scheme;
        if (!linear->tensor->scale)
            continue;
        if (!scheme)
            name_list_add(&widened, linear->name);
        else if (keeps_codes(plan, linear, scheme))
            kept++;
        else
            name_list_add(&rounded, linear->name);
    }
    if (kept)
        report_note(reporter, "repacked with their own codes: %zu layer%s", kept, plural(kept));
    if (widened.count)
        report_note(reporter, "quantized in the source, and written as float: %s", widened.text);
    if (rounded.count)
        report_warning(reporter,
                       "rounded again, which adds error, as the output has another type of code or "
                       "one symmetric scale a row: %s; the model's float weights would give a "
                       "better result",
                       rounded.text);
}

void report_source_changes(const struct plan *plan, struct reporter *reporter)
{
    json_object *rules = plan->source->dialect.rules;

    if (plan->is_repack)
        report_codes(plan, reporter);
    if (plan->source->dialect.format &&
        (json_member(rules, "kv_cache_scheme") || json_member(rules, "kv_cache_type") ||
         json_member(rules, "fa_quant_type")))
        report_warning(reporter, "the source's KV-cache scales are left out, so the output is "
                                 "served with a 16-bit cache");
    if (ascend_is_rotated(&plan->source->dialect) && !carries_settings(plan))
        report_warning(reporter,
                       "the source's description names a rotation for draft models (is_rot_used, "
                       "optional.quarot), which the output does not keep; serve it without "
                       "speculative decoding, or use --format ascend and no --method best");
}

bool carries_settings(const struct plan *plan)
{
    return is_ascend_format(plan->source->dialect.format) &&
           is_ascend_format(plan->options->format) && !plan->unties_head;
}
