#include "src/plan/schemes.h"

#include <string.h>

#include "base/pattern.h"
#include "src/plan/repack.h"

struct chooser {
    struct arena arena;
    struct decision *decisions;
    const struct layer_set *layers;
    const struct checkpoint *source;
    const char **groups; /* for each layer: the fused group that it is in, or NULL */
    struct reporter *reporter;
    struct error *err;
};

static void choose_scheme(struct decision *decision, enum scheme scheme)
{
    decision->scheme = scheme;
    decision->is_chosen = true;
}

/* Norms and the like are modules too, though no choice changes them. */
static bool matches_some_module(const struct checkpoint *source, const struct pattern *pattern)
{
    for (size_t i = 0; i < source->tensors.count; i++) {
        const struct tensor *tensor = &source->tensors.items[i];
        if (tensor->shape.rank < 2 && pattern_matches(pattern, module_of(tensor->name).text))
            return true;
    }
    return false;
}

static void widen_to_groups(struct chooser *chooser, const struct choice *choice,
                            const struct pattern *pattern, const struct table *touched)
{
    struct name_list widened = { 0 };

    for (size_t i = 0; i < chooser->layers->all.count; i++) {
        const char *name = chooser->layers->all.items[i].name;
        if (!chooser->groups[i] || !table_get(touched, chooser->groups[i]) ||
            pattern_matches(pattern, name))
            continue;
        choose_scheme(&chooser->decisions[i], choice->scheme);
        name_list_add(&widened, name);
    }
    if (widened.count)
        report_note(chooser->reporter,
                    "%s '%s' also applies to %s: servers fuse these with the layers it matches",
                    choice->flag, choice->pattern, widened.text);
}

static int apply_choice(struct chooser *chooser, const struct choice *choice, const char *example)
{
    struct pattern *pattern = pattern_compile(choice->pattern, chooser->err);
    struct table touched = { 0 };
    struct name_list kept = { 0 };
    bool matched = false;

    if (!pattern)
        return -1;
    for (size_t i = 0; i < chooser->layers->all.count; i++) {
        const struct layer *layer = &chooser->layers->all.items[i];
        if (!pattern_matches(pattern, layer->name))
            continue;
        matched = true;
        if (layer->role == ROLE_PROJECTION)
            choose_scheme(&chooser->decisions[i], choice->scheme);
        else if (choice->scheme != SCHEME_FLOAT)
            name_list_add(&kept, layer->name);
        if (chooser->groups[i])
            table_add(&touched, chooser->groups[i], layer);
    }
    widen_to_groups(chooser, choice, pattern, &touched);
    if (kept.count)
        report_note(chooser->reporter, "%s '%s' leaves %s float: only projections are quantized",
                    choice->flag, choice->pattern, kept.text);
    matched = matched || matches_some_module(chooser->source, pattern);
    table_free(&touched);
    pattern_free(pattern);
    if (!matched)
        return refuse(chooser->err,
                      "%s '%s' matches no module; a pattern must match a whole name, as '*.%s' "
                      "matches %s",
                      choice->flag, choice->pattern, last_part(example, '.'), example);
    return 0;
}

static int check_choices(const struct chooser *chooser)
{
    bool any = false;

    for (size_t i = 0; i < chooser->layers->all.count; i++) {
        const struct layer *layer = &chooser->layers->all.items[i];
        if (chooser->decisions[i].scheme == SCHEME_FLOAT)
            continue;
        any = true;
        if (layer->cols > MAX_ROW_VALUES)
            return refuse(chooser->err, "%s: %s has rows over the limit of %u values; --skip it",
                          layer->tensor->data->file->path, layer->name, MAX_ROW_VALUES);
    }
    return any ? 0
               : refuse(chooser->err,
                        "%s: every layer is skipped; for float output use `requant convert`",
                        chooser->source->path);
}

/* Whatever looks like a weight matrix and stays float for want of a rule. */
static struct name_list list_unknown(const struct chooser *chooser)
{
    struct name_list unknown = { 0 };

    for (size_t i = 0; i < chooser->layers->all.count; i++)
        if (chooser->layers->all.items[i].role == ROLE_UNKNOWN)
            name_list_add(&unknown, chooser->layers->all.items[i].name);
    for (size_t i = 0; i < chooser->source->tensors.count; i++) {
        const struct tensor *tensor = &chooser->source->tensors.items[i];
        if (tensor->shape.rank == 3 && !is_fused_experts(tensor) && !tower_of(tensor->name) &&
            (strstr(tensor->name, "expert") || strstr(tensor->name, "moe")))
            name_list_add(&unknown, tensor->name);
    }
    return unknown;
}

static int choose(struct chooser *chooser, const struct plan *plan)
{
    const struct plan_options *options = plan->options;
    struct name_list unknown = list_unknown(chooser);
    const char *example = NULL;

    for (size_t i = 0; i < chooser->layers->all.count; i++) {
        const struct layer *layer = &chooser->layers->all.items[i];
        chooser->groups[i] = fused_group_of(layer->name, &chooser->arena);
        chooser->decisions[i].scheme =
            layer->role == ROLE_PROJECTION ? options->scheme : SCHEME_FLOAT;
        if (plan->is_repack && repack_layer(plan, layer, chooser->err))
            return -1;
        if (!example && layer->role == ROLE_PROJECTION)
            example = layer->name;
    }
    if (!example)
        return refuse(chooser->err,
                      "%s: no layer is recognised as a projection to quantize%s%s; only `requant "
                      "convert` can take this model",
                      chooser->source->path, unknown.count ? " among " : "", unknown.text);
    for (size_t i = 0; i < options->choices.count; i++)
        if (apply_choice(chooser, &options->choices.items[i], example))
            return -1;
    if (unknown.count)
        report_warning(chooser->reporter, "no rule recognises these, so they stay float: %s",
                       unknown.text);
    return check_choices(chooser);
}

int schemes_choose(struct plan *plan, struct reporter *reporter, struct error *err)
{
    struct chooser chooser = { .decisions = plan->decisions,
                               .layers = &plan->layers,
                               .source = plan->source,
                               .reporter = reporter,
                               .err = err };

    chooser.groups = arena_allocate(&chooser.arena, plan->layers.all.count, sizeof *chooser.groups);
    int status = choose(&chooser, plan);
    arena_free(&chooser.arena);
    return status;
}
