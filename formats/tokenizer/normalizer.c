#include "formats/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/text.h"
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

static void append_in_form(struct normalizer_step *step, struct span text)
{
    uint8_t *mapped;
    ssize_t size =
        utf8proc_map((const uint8_t *)text.bytes, (ssize_t)text.size, &mapped, step->form);

    /* The text is valid, so only memory can be lacking. */
    buffer_append(&step->result, (struct span){ must(mapped), size });
    free(mapped);
}

static int append_replaced(struct span part, bool is_match, void *context)
{
    struct normalizer_step *step = context;

    buffer_append(&step->result, is_match ? step->content : part);
    return 0;
}

int normalize(struct normalizer *normalizer, struct span *text, struct error *err)
{
    for (size_t i = 0; i < normalizer->steps.count && text->size; i++) {
        struct normalizer_step *step = &normalizer->steps.items[i];
        step->result.size = 0;
        if (step->kind == STEP_UNICODE) {
            append_in_form(step, *text);
        } else if (step->kind == STEP_PREPEND) {
            buffer_append(&step->result, step->content);
            buffer_append(&step->result, *text);
        } else if (regex_scan(step->pattern, *text, append_replaced, step, err)) {
            return -1;
        }
        *text = buffer_span(&step->result);
    }
    return 0;
}
