#include "src/policy/unrecognised.h"

#include <string.h>

#include "src/model/model.h"

void keep_neighbours_float(const struct checkpoint *source, const struct linear_set *set,
                           struct decision *decisions, struct reporter *reporter)
{
    const struct linear *linears = set->all.items;
    struct arena arena = { 0 };
    struct table parents = { 0 };
    struct name_list kept = { 0 };

    if (model_can_be_checked(source) && !family_of(source->config)->is_not_run)
        return;
    for (size_t i = 0; i < set->all.count; i++)
        if (linears[i].role == ROLE_UNKNOWN && has_unknown_fusion(linears[i].name))
            table_add(&parents, sibling_of(linears[i].name, "", &arena), &linears[i]);
    for (size_t i = 0; i < set->all.count && parents.count; i++) {
        if (!decisions[i].scheme || !table_get(&parents, sibling_of(linears[i].name, "", &arena)))
            continue;
        decisions[i] = (struct decision){ NULL, REASON_NEIGHBOUR };
        name_list_add(&kept, linears[i].name);
    }
    if (kept.count)
        report_warning(reporter,
                       "a server may fuse these with an unrecognised layer beside them, so they "
                       "stay float unless --layer names them: %s",
                       kept.text);
    table_free(&parents);
    arena_free(&arena);
}

/* "moe.up_proj" of "model.layers.3.moe.up_proj": at most two components, and no number. */
static const char *kind_of(const char *name)
{
    const char *kind = last_part(name, '.'), *parent = kind - (kind > name);

    while (parent > name && parent[-1] != '.')
        parent--;
    return strchr("0123456789", *parent) ? kind : parent;
}

/* What stays float for want of a rule, without the user's word. */
struct remainder {
    struct arena arena;
    struct name_list names;
    struct table kinds;
    const char *skips; /* flags that would name it all */
    uint64_t parameters, understood;
    bool has_stacks;
    bool quantizes_any; /* if not, skipping the remainder is no remedy */
};

static void add_to_remainder(struct remainder *remainder, const struct linear *linear)
{
    const char *kind = kind_of(linear->name);

    remainder->parameters += linear->rows * linear->cols;
    remainder->has_stacks |= linear->role == ROLE_EXPERT_STACK;
    name_list_add(&remainder->names, linear->name);
    if (!table_add(&remainder->kinds, kind, kind))
        remainder->skips = arena_printf(
            &remainder->arena, "%s --skip %s", remainder->skips,
            shell_quoted(arena_printf(&remainder->arena, "*%s", kind), &remainder->arena));
}

static int report_remainder(const struct checkpoint *source, const struct remainder *remainder,
                            struct reporter *reporter, struct error *err)
{
    double share = 100 * (double)remainder->parameters / (double)checkpoint_parameters(source);

    if (!remainder->understood)
        return refuse(err,
                      "%s: no layer is recognised as a projection to quantize%s%s; only `requant "
                      "convert` can take this model",
                      source->path, remainder->names.count ? " among " : "", remainder->names.text);
    if (remainder->parameters > remainder->understood && remainder->quantizes_any)
        return refuse(err,
                      "%s: %.0f%% of the parameters are in %s, which requant cannot quantize: %s; "
                      "use `requant convert`, or to keep those float and quantize the rest add%s",
                      source->path, share,
                      remainder->has_stacks
                          ? "stacks of experts that are transposed (as in Llama-4) or have other "
                            "names (as in Granite), under a model_type that is not known for it"
                          : "unrecognised layers",
                      remainder->names.text, remainder->skips);
    if (remainder->parameters)
        report_warning(
            reporter, "no rule recognises these, so they stay float (%.1f%% of the parameters): %s",
            share, remainder->names.text);
    return 0;
}

/* "model.layers" of "model.layers.3.mlp.up_proj"; the parent, if the name has no number. */
static struct module_name stack_of(const char *name)
{
    struct module_name stack = module_of(name);

    for (char *dot = stack.text; (dot = strchr(dot, '.')); dot++)
        if (dot[1] && strchr("0123456789", dot[1])) {
            *dot = '\0';
            break;
        }
    return stack;
}

static bool is_text_stack(const char *stack)
{
    return matches_any(stack, LIST("layers", "model.layers", "*language_model*", "*text_model*",
                                   "*llm.*", "thinker.model.layers", "transformer.*", "*mtp*",
                                   "model.decoder.layers", "backbone.layers", "gpt_neox.layers"));
}

/* A tower that is not on our list of names shows as a second stack of layers. */
static void warn_of_other_stacks(const struct linear_set *set, const struct decision *decisions,
                                 struct reporter *reporter)
{
    struct arena arena = { 0 };
    struct table stacks = { 0 };
    struct name_list others = { 0 };

    for (size_t i = 0; i < set->all.count; i++) {
        if (!decisions[i].scheme || decisions[i].reason == REASON_CHOSEN)
            continue;
        struct module_name stack = stack_of(set->all.items[i].name);
        if (table_get(&stacks, stack.text))
            continue;
        table_add(&stacks, arena_printf(&arena, "%s", stack.text), set);
        if (!is_text_stack(stack.text))
            name_list_add(&others, stack.text);
    }
    if (stacks.count > 1 && others.count)
        report_warning(reporter,
                       "these are quantized, though they may not be part of the text model: %s; "
                       "servers may need a vision or audio tower in float, so keep one so with "
                       "--skip 'NAME.*'",
                       others.text);
    table_free(&stacks);
    arena_free(&arena);
}

int report_unrecognised(const struct checkpoint *source, const struct linear_set *set,
                        const struct decision *decisions, struct reporter *reporter,
                        struct error *err)
{
    struct remainder remainder = { .skips = "" };

    for (size_t i = 0; i < set->all.count; i++) {
        const struct linear *linear = &set->all.items[i];
        bool has_no_rule = linear->role == ROLE_UNKNOWN || linear->role == ROLE_EXPERT_STACK;
        remainder.quantizes_any |= decisions[i].scheme != NULL;
        if (linear->role == ROLE_PROJECTION)
            remainder.understood += linear->rows * linear->cols;
        else if (has_no_rule && decisions[i].reason != REASON_CHOSEN &&
                 decisions[i].reason != REASON_RECIPE)
            add_to_remainder(&remainder, linear);
    }
    int status = report_remainder(source, &remainder, reporter, err);
    if (!status)
        warn_of_other_stacks(set, decisions, reporter);
    table_free(&remainder.kinds);
    arena_free(&remainder.arena);
    return status;
}
