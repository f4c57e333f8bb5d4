#include "src/policy/family_rules.h"

void keep_slabs_loadable(struct policy *policy, struct reporter *reporter)
{
    const struct plan_options *options = policy->options;
    enum engine engine = options->target.engine;
    bool is_vllm = options->format == FORMAT_COMPRESSED_TENSORS &&
                   (engine == ENGINE_VLLM || engine == ENGINE_NONE);
    uint64_t kept = 0;

    if (!expert_layout_of(policy->source->config)->is_served_as_slabs)
        return;
    for (size_t i = 0; i < policy->linears.all.count; i++) {
        const struct linear *linear = &policy->linears.all.items[i];
        struct decision *intent = &policy->intents[i];
        /* A static default is made dynamic later. */
        bool is_dynamic = intent->scheme == DEFAULT_SCHEME ||
                          (is_static(intent->scheme) && intent->reason != REASON_CHOSEN);
        if (!intent->scheme || !experts_prefix(linear->name) || (is_vllm && is_dynamic))
            continue;
        *intent = (struct decision){ NULL, REASON_SERVER };
        kept += linear->rows * linear->cols;
    }
    if (kept)
        report_warning(reporter,
                       "the experts stay float (%.0f%% of the parameters): they have biases, and "
                       "requant can write them in 8 bits only for --engine vllm with --scheme "
                       "w8a8. `requant convert` gives nearly the same size with no error",
                       100 * (double)kept / (double)checkpoint_parameters(policy->source));
}
