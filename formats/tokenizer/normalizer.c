#include "formats/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/text.h"
#include "formats/tokenizer/normal_form.h"
#include "formats/tokenizer/regex.h"

struct normalizer_step {
    enum { STEP_UNICODE, STEP_PREPEND, STEP_REPLACE } kind;
    utf8proc_option_t form;
    struct regex *pattern;
    struct span content;
    struct buffer result;
};

static const struct {
    const char *name;
    utf8proc_option_t options;
} forms[] = {
    { "NFC", UTF8PROC_COMPOSE },
    { "NFD", UTF8PROC_DECOMPOSE },
    { "NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT },
    { "NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT },
};

static int read_step(struct normalizer_step *step, json_object *json, const struct origin *origin)
{
    const char *type = json_string(json, "type");

    for (size_t i = 0; i < COUNT_OF(forms); i++)
        if (text_is(type, forms[i].name)) {
            step->kind = STEP_UNICODE;
            step->form = forms[i].options | UTF8PROC_STABLE;
            return 0;
        }
    if (text_is(type, "Prepend")) {
        step->kind = STEP_PREPEND;
        return keep_string(origin, json, "prepend", &step->content);
    }
    if (text_is(type, "Replace")) {
        step->kind = STEP_REPLACE;
        step->pattern = regex_read(origin, json_member(json, "pattern"));
        return step->pattern ? keep_string(origin, json, "content", &step->content) : -1;
    }
    return refuse_unsupported(origin, "normalizer", type);
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
int normalizer_read(struct normalizer *normalizer, json_object *json, const struct origin *origin)
{
    json_object *parts = json_member(json, "normalizers");

    normalizer->path = origin->path;
    if (json && !text_is(json_string(json, "type"), "Sequence"))
        return read_step(array_push(&normalizer->steps, (struct normalizer_step){ 0 }), json,
                         origin);
    for (size_t i = 0; i < json_length(parts); i++)
        if (normalizer_read(normalizer, json_object_array_get_idx(parts, i), origin))
            return -1;
    return 0;
}

void normalizer_free(struct normalizer *normalizer)
{
    for (size_t i = 0; i < normalizer->steps.count; i++) {
        regex_free(normalizer->steps.items[i].pattern);
        free(normalizer->steps.items[i].result.bytes);
    }
    free(normalizer->steps.items);
}

struct rewriting {
    struct normalizer_step *step;
    struct growth growth;
};

static int append(struct rewriting *rewriting, struct span text)
{
    if (growth_take(&rewriting->growth, text.size))
        return -1;
    buffer_append(&rewriting->step->result, text);
    return 0;
}

static int append_replaced(struct span part, bool is_match, void *context)
{
    struct rewriting *rewriting = context;

    return append(rewriting, is_match ? rewriting->step->content : part);
}

static int rewrite(struct rewriting *rewriting, struct span text)
{
    struct normalizer_step *step = rewriting->step;

    step->result.size = 0;
    if (step->kind == STEP_PREPEND)
        return append(rewriting, step->content) ? -1 : append(rewriting, text);
    if (step->kind == STEP_REPLACE)
        return regex_scan(step->pattern, text, append_replaced, rewriting, rewriting->growth.err);
    append_in_form(&step->result, text, step->form);
    return growth_take(&rewriting->growth, step->result.size);
}

int normalize(struct normalizer *normalizer, struct span *text, struct error *err)
{
    struct growth growth = growth_for(*text, normalizer->path, err);

    for (size_t i = 0; i < normalizer->steps.count && text->size; i++) {
        struct normalizer_step *step = &normalizer->steps.items[i];
        if (rewrite(&(struct rewriting){ step, growth }, *text))
            return -1;
        *text = buffer_span(&step->result);
    }
    return 0;
}
