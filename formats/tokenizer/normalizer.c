#include "formats/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "formats/tokenizer/regex.h"

enum { LONGEST_DECOMPOSITION = 18, POINT_BITS = 21, CLASS_SHIFT = 56 };

static uint64_t class_of(int32_t point)
{
    return (uint8_t)utf8proc_get_property(point)->combining_class;
}

static int by_key(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* A key is a mark's class, then its place, then the mark. */
static void sort_marks(int32_t *marks, size_t count)
{
    uint64_t *keys = allocate(count, sizeof *keys);

    for (size_t i = 0; i < count; i++)
        keys[i] = class_of(marks[i]) << CLASS_SHIFT | (uint64_t)i << POINT_BITS | marks[i];
    qsort(keys, count, sizeof *keys, by_key);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] % (1 << POINT_BITS));
    free(keys);
}

static void order_canonically(int32_t *points, size_t count)
{
    for (size_t first = 0, end; first < count; first = end + 1) {
        for (end = first; end < count && class_of(points[end]);)
            end++;
        if (end - first > 1)
            sort_marks(points + first, end - first);
    }
}

/* What utf8proc_map() gives for valid text. That takes quadratic time to order a run of combining
 * marks; this does not. */
static void append_in_form(struct buffer *out, struct span text, utf8proc_option_t form)
{
    ARRAY(int32_t) points = { 0 };

    for (size_t at = 0; at < text.size; at = utf8_next(text, at)) {
        int32_t parts[LONGEST_DECOMPOSITION];
        ssize_t count =
            utf8proc_decompose_char(utf8_decode(text, at), parts, COUNT_OF(parts), form, NULL);
        for (ssize_t i = 0; i < MIN(count, LONGEST_DECOMPOSITION); i++)
            array_push(&points, parts[i]);
    }
    order_canonically(points.items, points.count);
    array_push(&points, 0); /* room for the NUL: the UTF-8 is written over the points */
    ssize_t size = utf8proc_reencode(points.items, (ssize_t)points.count - 1, form);
    buffer_append(out, (struct span){ (const char *)points.items, size });
    free(points.items);
}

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

int normalizer_add(void *part, json_object *json, const struct origin *origin)
{
    struct normalizer *normalizer = part;
    struct normalizer_step *step = array_push(&normalizer->steps, (struct normalizer_step){ 0 });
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
        return regex_scan(step->pattern, text, append_replaced, rewriting,
                          rewriting->growth.origin);
    append_in_form(&step->result, text, step->form);
    return growth_take(&rewriting->growth, step->result.size);
}

int normalize(struct normalizer *normalizer, struct span *text, const struct origin *origin)
{
    struct growth growth = growth_for(*text, origin);

    for (size_t i = 0; i < normalizer->steps.count && text->size; i++) {
        struct normalizer_step *step = &normalizer->steps.items[i];
        if (rewrite(&(struct rewriting){ step, growth }, *text))
            return -1;
        *text = buffer_span(&step->result);
    }
    return 0;
}
