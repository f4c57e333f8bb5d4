#include "src/policy/recipes.h"

/* Recipes that also hold for models with no row of their own, such as DeepSeek-V4.1. Where only one
 * vendor has an 8-bit recipe, it serves for both formats. */
static const struct {
    const char *const *families;
    struct vendor_recipe recipe;
} others[] = {
    { LIST("deepseek_v4*"),
      { .floats = LIST("*.attn.wq_a", "*.attn.wkv", "*.attn.wo_b", "*.attn.indexer.*") } },
};

struct vendor_recipe recipe_for(json_object *config, enum format format)
{
    const struct multimodal *multimodal = multimodal_of(config);
    const struct family *family = family_of(config);

    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (config_is_family(config, others[i].families))
            return others[i].recipe;
    if (!family)
        return (struct vendor_recipe){ 0 };
    if (!is_ascend_format(format))
        return family->compressor;
    return multimodal && multimodal->modelslim ? *multimodal->modelslim : family->modelslim;
}

/* The projections that a recipe leaves float. */
struct spared {
    struct arena arena;
    size_t count;
    const char *flags; /* that would quantize them */
};

static void spare(struct policy *policy, const char *glob, struct spared *spared)
{
    const struct scheme *scheme = NULL;
    bool has_experts = config_experts(policy->source->config);
    size_t before = spared->count;

    for (size_t i = 0; i < policy->linears.all.count; i++) {
        const char *name = policy->linears.all.items[i].name;
        if (!matches_any(name, LIST(glob)))
            continue;
        spared->count += policy->intents[i].scheme != NULL;
        scheme = scheme_by_default(policy->options, name);
        /* A model with experts is static only in attention. */
        if (is_static(scheme) && has_experts && !is_attention(name))
            scheme = DEFAULT_SCHEME;
        if (!policy->options->ignores_recipe)
            policy->intents[i] = (struct decision){ NULL, REASON_RECIPE };
    }
    if (spared->count > before)
        spared->flags = arena_printf(&spared->arena, "%s --layer '%s=%s'", spared->flags, glob,
                                     scheme_name(scheme));
}

static bool is_dense_layer(const struct policy *policy, unsigned layer, struct arena *arena)
{
    return table_get(&policy->linears.by_name,
                     arena_printf(arena, "model.layers.%u.mlp.down_proj", layer));
}

void follow_recipe(struct policy *policy, struct reporter *reporter)
{
    const struct plan_options *options = policy->options;
    struct vendor_recipe recipe = recipe_for(policy->source->config, options->format);
    struct spared spared = { .flags = "" };

    for (const char *const *glob = recipe.floats; glob && *glob; glob++)
        spare(policy, *glob, &spared);
    for (unsigned layer = 0;
         recipe.spares_dense_layers && is_dense_layer(policy, layer, &spared.arena); layer++)
        spare(policy, arena_printf(&spared.arena, "model.layers.%u.*", layer), &spared);

    policy->follows_recipe = spared.count && !options->ignores_recipe;
    if (policy->follows_recipe)
        report_note(reporter,
                    "the default is the vendor's recipe, which leaves %zu layer%s float; to "
                    "quantize them, add%s",
                    spared.count, plural(spared.count), spared.flags);
    else if (spared.count)
        report_note(
            reporter,
            "not following the vendor's recipe, which leaves %zu layer%s float: the folder was "
            "begun without it; --force starts it again",
            spared.count, plural(spared.count));
    arena_free(&spared.arena);
}
