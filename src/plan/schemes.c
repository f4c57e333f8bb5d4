#include "src/plan/schemes.h"

#include <string.h>

#include "base/pattern.h"
#include "src/plan/repack.h"
#include "src/plan/unrecognised.h"

struct chooser {
    struct arena arena;
    struct decision *decisions;
    const struct linear_set *linears;
    const struct checkpoint *source;
    const char **groups; /* for each layer: the fused group that it is in, or NULL */
    struct reporter *reporter;
    struct error *err;
};

static void choose_scheme(struct decision *decision, const struct scheme *scheme)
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

    for (size_t i = 0; i < chooser->linears->all.count; i++) {
        const char *name = chooser->linears->all.items[i].name;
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
    for (size_t i = 0; i < chooser->linears->all.count; i++) {
        const struct linear *linear = &chooser->linears->all.items[i];
        if (!pattern_matches(pattern, linear->name))
            continue;
        matched = true;
        if (linear->role == ROLE_PROJECTION || !choice->scheme)
            choose_scheme(&chooser->decisions[i], choice->scheme);
        else
            name_list_add(&kept, linear->name);
        if (chooser->groups[i])
            table_add(&touched, chooser->groups[i], linear);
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

static int check_choices(const struct chooser *chooser, enum format format)
{
    bool any = false;

    for (size_t i = 0; i < chooser->linears->all.count; i++) {
        const struct linear *linear = &chooser->linears->all.items[i];
        if (!chooser->decisions[i].scheme)
            continue;
        any = true;
        if (has_codes(chooser->decisions[i].scheme, CODE_E4M3) && is_ascend_format(format))
            return refuse(
                chooser->err,
                "%s: %s is FP8, which the Ascend formats do not have; add --scheme w8a8 to "
                "round it to INT8",
                chooser->source->path, linear->name);
        if (linear->cols > MAX_ROW_VALUES)
            return refuse(chooser->err, "%s: %s has rows over the limit of %u values; --skip it",
                          linear->tensor->data->file->path, linear->name, MAX_ROW_VALUES);
    }
    return any ? 0
               : refuse(chooser->err,
                        "%s: every layer is skipped or must stay float; for float output use "
                        "`requant convert`",
                        chooser->source->path);
}

static int choose(struct chooser *chooser, struct plan *plan)
{
    const struct plan_options *options = plan->options;
    const char *example = NULL;

    for (size_t i = 0; i < chooser->linears->all.count; i++) {
        const struct linear *linear = &chooser->linears->all.items[i];
        chooser->groups[i] = fused_group_of(linear->name, plan->source->config, &chooser->arena);
        chooser->decisions[i].scheme = linear->role == ROLE_PROJECTION ? options->scheme : NULL;
        if (plan->is_repack && repack_linear(plan, linear, chooser->err))
            return -1;
        if (!example && linear->role == ROLE_PROJECTION)
            example = linear->name;
    }
    if (!plan->is_repack)
        keep_neighbours_float(plan, chooser->reporter);
    for (size_t i = 0; i < options->choices.count && example; i++)
        if (apply_choice(chooser, &options->choices.items[i], example))
            return -1;
    return report_unrecognised(plan, chooser->reporter, chooser->err)
               ? -1
               : check_choices(chooser, options->format);
}

int schemes_choose(struct plan *plan, struct reporter *reporter, struct error *err)
{
    struct chooser chooser = { .decisions = plan->decisions,
                               .linears = &plan->linears,
                               .source = plan->source,
                               .reporter = reporter,
                               .err = err };

    chooser.groups =
        arena_allocate(&chooser.arena, plan->linears.all.count, sizeof *chooser.groups);
    int status = choose(&chooser, plan);
    arena_free(&chooser.arena);
    return status;
}
