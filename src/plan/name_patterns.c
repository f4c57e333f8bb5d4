/* Each loader matches entries against its own module names, which differ from the checkpoint's in
 * their first components, and some SGLang versions match a literal as a substring. So an entry is
 * a regex for the shortest ending of a name that tells it from every layer of another scheme. */
#include "src/plan/name_patterns.h"

#include <ctype.h>
#include <string.h>

#define ANY_START "re:(.*\\.)?"
#define ANYTHING_BELOW "(\\..*)?"

/* vLLM asks about "experts.0.gate_proj" whatever the files call it. */
#define EXPERT_PROJECTIONS "\\.\\d+\\.(\\w+_proj|w[123])"

/* A kind is a name as a regex, with its numbers left open. */
struct others {
    struct arena arena;
    struct table by_kind, endings;
};

static bool is_routed(const struct linear *linear)
{
    return linear->role == ROLE_EXPERT_STACK ||
           (linear->role == ROLE_PROJECTION && experts_prefix(linear->name));
}

/* For routed experts it stops after "experts": all those of a layer share their scheme. */
static const char *regex_for(const struct linear *linear, bool any_numbers, struct arena *arena)
{
    const char *name =
        is_routed(linear) ? experts_module_of(linear->tensor->name, arena) : linear->name;
    char *regex = arena_allocate(arena, 3 * strlen(name) + 1, 1), *out = regex;

    for (const char *at = name; *at;) {
        size_t digits = strspn(at, "0123456789");
        if (any_numbers && digits && at > name && at[-1] == '.' &&
            (at[digits] == '.' || !at[digits])) {
            out = stpcpy(out, "\\d+");
            at += digits;
            continue;
        }
        if (ispunct((unsigned char)*at) && *at != '_')
            *out++ = '\\';
        *out++ = *at++;
    }
    return regex;
}

/* What follows the first component of a regex for a name; NULL if nothing does. */
static const char *drop_component(const char *regex)
{
    const char *dot = strstr(regex, "\\.");
    return dot ? dot + 2 : NULL;
}

static void add_other(struct others *others, const char *kind)
{
    if (table_add(&others->by_kind, kind, kind))
        return;
    for (const char *ending = kind; ending; ending = drop_component(ending)) {
        if (!table_get(&others->endings, ending))
            table_add(&others->endings, ending, arena_allocate(&others->arena, 1, sizeof(size_t)));
        ++*(size_t *)table_get(&others->endings, ending);
    }
}

/* How many of the other kinds end in these whole components. */
static size_t count_ending(const struct others *others, const char *ending)
{
    const size_t *count = table_get(&others->endings, ending);
    return count ? *count : 0;
}

/* The entry, up to the end of the layer's name. */
static const char *entry_for(struct others *others, const struct linear *linear)
{
    struct arena *arena = &others->arena;
    const char *kind = regex_for(linear, true, arena), *shortest = NULL;

    if (!table_get(&others->by_kind, kind)) {
        /* Two components at least, so that the ending says where the layer is. */
        for (const char *at = kind; at && (at == kind || drop_component(at));
             at = drop_component(at))
            if (!count_ending(others, at))
                shortest = at;
        return arena_printf(arena, "%s%s",
                            shortest ? ANY_START : "re:", shortest ? shortest : kind);
    }
    /* Some of its kind have another scheme, so the numbers matter. */
    const char *exact = regex_for(linear, false, arena);
    if (count_ending(others, kind) > 1)
        return arena_printf(arena, "re:%s", exact);
    while ((starts_with(kind, "model\\.") || starts_with(kind, "language_model\\.")) &&
           count_ending(others, drop_component(kind)) == 1) {
        kind = drop_component(kind);
        exact = drop_component(exact);
    }
    return arena_printf(arena, ANY_START "%s", exact);
}

static const char *whole_entry(struct others *others, const struct linear *linear,
                               const struct scheme *scheme)
{
    /* Loaders rename the layers inside a tower. */
    if (linear->role == ROLE_TOWER)
        return arena_printf(&others->arena, ANY_START "%s" ANYTHING_BELOW "$",
                            tower_of(linear->name));
    const char *tail = !scheme ? ANYTHING_BELOW : EXPERT_PROJECTIONS;
    return arena_printf(&others->arena, "%s%s$", entry_for(others, linear),
                        is_routed(linear) ? tail : "");
}

void add_name_patterns(json_object *entries, const struct plan *plan, const struct scheme *scheme)
{
    const struct linear *linears = plan->policy->linears.all.items;
    struct others others = { 0 };
    struct table written = { 0 };

    for (size_t i = 0; i < plan->linear_count; i++)
        if (plan->linears[i].scheme != scheme)
            add_other(&others, regex_for(&linears[i], true, &others.arena));
    for (size_t i = 0; i < plan->linear_count; i++) {
        if (plan->linears[i].scheme != scheme || linears[i].role == ROLE_EMBEDDING ||
            text_is(linears[i].name, "lm_head"))
            continue;
        const char *entry = whole_entry(&others, &linears[i], scheme);
        if (!table_add(&written, entry, entry))
            json_object_array_add(entries, json_object_new_string(entry));
    }
    table_free(&others.endings);
    table_free(&others.by_kind);
    table_free(&written);
    arena_free(&others.arena);
}
