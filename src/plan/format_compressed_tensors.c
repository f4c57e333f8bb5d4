/* The format of vLLM, SGLang and transformers. Every Linear is quantized unless `ignore` names it.
 *
 * Each loader matches `ignore` against its own module names, which differ from the checkpoint's
 * in their first components, and some SGLang versions match a literal as a substring. So an entry
 * is a regex for the shortest ending of a name that tells it from every quantized layer. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "formats/compressed_tensors.h"
#include "src/plan/format.h"

#define ANY_START "re:(.*\\.)?"

struct ignore_list {
    struct arena arena;
    struct table kinds, written;   /* a kind is a name as a regex, with its numbers left open */
    ARRAY(const char *) quantized; /* kinds */
    json_object *entries;
};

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
}

/* A regex for the name. One for a routed expert covers all the experts of its layer: vLLM asks
 * about "experts.0.gate_proj" whatever the files call it. */
static const char *regex_for(const struct layer *layer, bool any_numbers, struct arena *arena)
{
    size_t experts = layer->role == ROLE_PROJECTION ? experts_prefix(layer->name) : 0;
    const char *name = layer->name, *end = name + (experts ? experts : strlen(name));
    char *regex = arena_allocate(arena, 3 * strlen(name) + sizeof "(\\..*)?", 1), *out = regex;

    for (const char *at = name; at < end;) {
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
    stpcpy(out, experts ? "(\\..*)?" : "");
    return regex;
}

/* How many quantized kinds end in these whole components. */
static size_t count_ending(const struct ignore_list *list, const char *ending)
{
    size_t count = 0;

    for (size_t i = 0; i < list->quantized.count; i++) {
        const char *kind = list->quantized.items[i];
        size_t rest = strlen(kind) - strlen(ending);
        count += ends_with(kind, ending) && (rest == 0 || kind[rest - 1] == '.');
    }
    return count;
}

/* What follows the first component of a regex for a name; NULL if nothing does. */
static const char *drop_component(const char *regex)
{
    const char *dot = strstr(regex, "\\.");
    return dot && dot[-1] != '(' ? dot + 2 : NULL;
}

static const char *entry_for(struct ignore_list *list, const struct layer *layer)
{
    struct arena *arena = &list->arena;
    const char *kind = regex_for(layer, true, arena), *shortest = NULL;

    if (layer->role == ROLE_TOWER)
        return arena_printf(arena, ANY_START "%s(\\..*)?$", tower_of(layer->name));
    if (!table_get(&list->kinds, kind)) {
        /* Two components at least, so that the ending says where the layer is. */
        for (const char *at = kind; at && (at == kind || drop_component(at));
             at = drop_component(at))
            if (!count_ending(list, at))
                shortest = at;
        return arena_printf(arena, "%s%s$",
                            shortest ? ANY_START : "re:", shortest ? shortest : kind);
    }
    /* Others of its kind are quantized, so the numbers matter. */
    const char *exact = regex_for(layer, false, arena);
    if (count_ending(list, kind) > 1)
        return arena_printf(arena, "re:%s$", exact);
    while ((starts_with(kind, "model\\.") || starts_with(kind, "language_model\\.")) &&
           count_ending(list, drop_component(kind)) == 1) {
        kind = drop_component(kind);
        exact = drop_component(exact);
    }
    return arena_printf(arena, ANY_START "%s$", exact);
}

static void add_entry(struct ignore_list *list, const char *entry)
{
    if (!table_add(&list->written, entry, entry))
        json_object_array_add(list->entries, json_object_new_string(entry));
}

static void describe(struct plan *plan, json_object *config)
{
    struct ignore_list list = { .entries =
                                    compressed_tensors_describe(config, plan->options->scheme) };
    const struct layer *layers = plan->layers.all.items;

    for (size_t i = 0; i < plan->layers.all.count; i++) {
        if (plan->schemes[i] == SCHEME_FLOAT)
            continue;
        const char *kind = regex_for(&layers[i], true, &list.arena);
        if (!table_add(&list.kinds, kind, kind))
            array_push(&list.quantized, kind);
    }
    /* A tied head is a Linear with no tensor of its own. */
    add_entry(&list, "lm_head");
    for (size_t i = 0; i < plan->layers.all.count; i++)
        if (plan->schemes[i] == SCHEME_FLOAT && layers[i].role != ROLE_EMBEDDING &&
            !text_is(layers[i].name, "lm_head"))
            add_entry(&list, entry_for(&list, &layers[i]));
    free(list.quantized.items);
    table_free(&list.kinds);
    table_free(&list.written);
    arena_free(&list.arena);
}

const struct output_format compressed_tensors_format = { "compressed-tensors", add_layer,
                                                         describe };
