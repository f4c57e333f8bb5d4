#include "src/plan/repack.h"

#include "formats/dialects/ascend.h"
#include "quant/encoding.h"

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

    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct linear *linear = plan->linears[i].linear;
        const struct scheme *scheme = plan->linears[i].scheme;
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

    if (plan->policy->is_repack)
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
