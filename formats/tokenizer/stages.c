#include "formats/tokenizer/stages.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "formats/tokenizer/regex.h"

#define GPT2_WORDS \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* What a split does with its matches. */
enum behavior { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS };
static const char *const behaviors[] = { "Isolated", "Removed", "MergedWithPrevious",
                                         "MergedWithNext", "Contiguous" };

/* Stages that each lengthen a text could together take any amount of memory and time. The worst
 * sound one is NFKC, which makes 33 bytes of 3. */
enum { MAX_GROWTH = 16, MAX_PREFIX_BYTES = 256 };

static const struct {
    const char *name;
    utf8proc_option_t options;
} forms[] = {
    { "NFC", UTF8PROC_COMPOSE },
    { "NFD", UTF8PROC_DECOMPOSE },
    { "NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT },
    { "NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT },
};

struct stage {
    enum {
        STAGE_NORMAL_FORM,
        STAGE_REPLACE,     /* the pattern's matches with the mark */
        STAGE_MARK_SPACES, /* the same for spaces */
        STAGE_PREPEND,     /* the mark */
        STAGE_PREFIX,      /* the same, unless the text starts with it */
        STAGE_SPELL_BYTES,
        STAGE_SPLIT,
    } kind;
    utf8proc_option_t form;
    struct regex *pattern;
    enum behavior behavior;
    bool is_inverted, is_for_first_only;
    struct span mark;
    struct buffer result;
    size_t limit; /* of the result */
};

int read_normalizer(void *list, json_object *json, const struct origin *origin)
{
    stage_list *stages = list;
    struct stage *stage = array_push(stages, (struct stage){ .kind = STAGE_NORMAL_FORM });
    const char *type = json_string(json, "type");

    for (size_t i = 0; i < COUNT_OF(forms); i++)
        if (text_is(type, forms[i].name)) {
            stage->form = forms[i].options | UTF8PROC_STABLE;
            return 0;
        }
    if (text_is(type, "Prepend")) {
        stage->kind = STAGE_PREPEND;
        return keep_string(origin, json, "prepend", &stage->mark);
    }
    if (text_is(type, "Replace")) {
        stage->kind = STAGE_REPLACE;
        stage->pattern = regex_read(origin, json_member(json, "pattern"));
        return stage->pattern ? keep_string(origin, json, "content", &stage->mark) : -1;
    }
    return refuse_unsupported(origin, "normalizer", type);
}

static int add_split(stage_list *stages, struct regex *pattern, enum behavior behavior,
                     bool is_inverted)
{
    array_push(stages, (struct stage){ .kind = STAGE_SPLIT,
                                       .pattern = pattern,
                                       .behavior = behavior,
                                       .is_inverted = is_inverted });
    return pattern ? 0 : -1;
}

int add_word_split(stage_list *stages, const char *pattern, const struct origin *origin)
{
    return add_split(stages, regex_compile(origin, pattern), ISOLATED, false);
}

static int read_split(stage_list *stages, json_object *json, const struct origin *origin)
{
    const char *behavior = json_string(json, "behavior");

    for (size_t i = 0; i < COUNT_OF(behaviors); i++)
        if (text_is(behavior, behaviors[i]))
            return add_split(stages, regex_read(origin, json_member(json, "pattern")), i,
                             json_flag(json, "invert", false));
    return refuse_unsupported(origin, "Split behavior", behavior);
}

static int read_byte_level(stage_list *stages, json_object *json, const struct origin *origin)
{
    if (json_flag(json, "add_prefix_space", true))
        array_push(stages, (struct stage){ .kind = STAGE_PREFIX, .mark = span_of(" ") });
    if (json_flag(json, "use_regex", true) && add_word_split(stages, GPT2_WORDS, origin))
        return -1;
    array_push(stages, (struct stage){ .kind = STAGE_SPELL_BYTES });
    return 0;
}

static int read_metaspace(stage_list *stages, json_object *json, const struct origin *origin)
{
    const char *scheme = json_string(json, "prepend_scheme");
    struct span mark;

    if (!scheme)
        scheme = json_flag(json, "add_prefix_space", true) ? "always" : "never";
    if (keep_string(origin, json, "replacement", &mark))
        return -1;
    array_push(stages, (struct stage){ .kind = STAGE_MARK_SPACES, .mark = mark });
    if (text_is(scheme, "always") || text_is(scheme, "first"))
        array_push(stages, (struct stage){ .kind = STAGE_PREFIX,
                                           .mark = mark,
                                           .is_for_first_only = text_is(scheme, "first") });
    else if (!text_is(scheme, "never"))
        return refuse_unsupported(origin, "prepend_scheme", scheme);
    if (json_flag(json, "split", true))
        return add_split(stages, regex_literal(origin, mark), MERGED_WITH_NEXT, false);
    return 0;
}

int read_pre_tokenizer(void *stages, json_object *json, const struct origin *origin)
{
    const char *type = json_string(json, "type");

    if (text_is(type, "Split"))
        return read_split(stages, json, origin);
    if (text_is(type, "ByteLevel"))
        return read_byte_level(stages, json, origin);
    if (text_is(type, "Metaspace"))
        return read_metaspace(stages, json, origin);
    if (text_is(type, "Digits"))
        return add_split(stages, regex_compile(origin, "\\p{N}"),
                         json_flag(json, "individual_digits", false) ? ISOLATED : CONTIGUOUS,
                         false);
    return refuse_unsupported(origin, "pre-tokenizer", type);
}

void stages_free(stage_list *stages)
{
    for (size_t i = 0; i < stages->count; i++) {
        regex_free(stages->items[i].pattern);
        free(stages->items[i].result.bytes);
    }
    free(stages->items);
}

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

/* GPT-2's alphabet: a printable Latin-1 byte stands for itself, and the 68 others take the code
 * points from U+0100 on, in order. */
static int32_t letter_for_byte(uint8_t byte)
{
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 0x121 + byte - 0x7f;
    return byte == 0xad ? 0x143 : byte;
}

static void spell_bytes(struct buffer *out, struct span text)
{
    for (size_t i = 0; i < text.size; i++) {
        uint8_t bytes[4];
        ssize_t size = utf8proc_encode_char(letter_for_byte(text.bytes[i]), bytes);
        buffer_append(out, (struct span){ (const char *)bytes, size });
    }
}

static int append_replaced(struct span part, bool is_match, void *context)
{
    struct stage *stage = context;

    if (stage->result.size <= stage->limit)
        buffer_append(&stage->result, is_match ? stage->mark : part);
    return 0;
}

/* Any stage but a split. Points `text` at the result, and refuses one of over `limit` bytes. */
static int rewrite(struct stage *stage, struct span *text, bool is_first, size_t limit,
                   const struct origin *origin)
{
    stage->result.size = 0;
    stage->limit = limit;
    if (stage->kind == STAGE_NORMAL_FORM) {
        append_in_form(&stage->result, *text, stage->form);
    } else if (stage->kind == STAGE_REPLACE) {
        if (regex_scan(stage->pattern, *text, append_replaced, stage, origin))
            return -1;
    } else if (stage->kind == STAGE_MARK_SPACES) {
        for (size_t i = 0; i < text->size; i++)
            append_replaced(span_between(*text, i, i + 1), text->bytes[i] == ' ', stage);
    } else if (stage->kind == STAGE_SPELL_BYTES) {
        spell_bytes(&stage->result, *text);
    } else {
        bool has_prefix = stage->kind == STAGE_PREFIX && span_starts_with(*text, stage->mark);
        if ((is_first || !stage->is_for_first_only) && !has_prefix)
            buffer_append(&stage->result, stage->mark);
        buffer_append(&stage->result, *text);
    }
    *text = buffer_span(&stage->result);
    if (text->size > limit)
        return refuse(origin->err, "%s: lengthens the text by over the limit of %d times",
                      origin->path, MAX_GROWTH);
    return 0;
}

static size_t room_for(struct span text)
{
    return MAX_GROWTH * text.size + MAX_PREFIX_BYTES;
}

int normalize(stage_list *stages, struct span *text, const struct origin *origin)
{
    size_t limit = room_for(*text);

    for (size_t i = 0; i < stages->count && text->size; i++)
        if (rewrite(&stages->items[i], text, true, limit, origin))
            return -1;
    return 0;
}

/* One text's way through the stages. */
struct route {
    stage_list *stages;
    struct bpe *bpe;
    id_list *ids;
    const struct origin *origin;
    size_t room; /* for the bytes that they add */
};

static int pass_on(struct route *route, size_t index, struct span text, bool is_first);

struct splitting {
    struct route *route;
    size_t index;        /* of the stage */
    const char *first;   /* where the input starts, if that is in this text */
    struct span pending; /* held back, as the next part may join it */
    bool was_match;
};

/* NOLINTNEXTLINE(misc-no-recursion): bounded by the number of stages */
static int flush(const struct splitting *split)
{
    return pass_on(split->route, split->index + 1, split->pending,
                   split->pending.bytes == split->first);
}

static bool joins(enum behavior behavior, bool was_match, bool is_match)
{
    return (behavior == MERGED_WITH_PREVIOUS && !was_match && is_match) ||
           (behavior == MERGED_WITH_NEXT && was_match && !is_match) ||
           (behavior == CONTIGUOUS && was_match == is_match);
}

static int take_part(struct span part, bool is_match, void *context)
{
    struct splitting *split = context;
    const struct stage *stage = &split->route->stages->items[split->index];

    is_match ^= stage->is_inverted;
    if (joins(stage->behavior, split->was_match, is_match)) {
        split->pending.size += part.size;
    } else {
        if (flush(split))
            return -1;
        split->pending =
            (struct span){ part.bytes, stage->behavior == REMOVED && is_match ? 0 : part.size };
    }
    split->was_match = is_match;
    return 0;
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by the number of stages */
static int pass_on(struct route *route, size_t index, struct span text, bool is_first)
{
    if (!text.size)
        return 0;
    if (index == route->stages->count) {
        bpe_encode(route->bpe, text, route->ids);
        return 0;
    }
    struct stage *stage = &route->stages->items[index];
    if (stage->kind != STAGE_SPLIT) {
        size_t size = text.size;
        if (rewrite(stage, &text, is_first, size + route->room, route->origin))
            return -1;
        route->room -= text.size - MIN(text.size, size);
        return pass_on(route, index + 1, text, is_first);
    }

    struct splitting split = {
        route, index, is_first ? text.bytes : NULL, { text.bytes, 0 }, false
    };
    if (regex_scan(stage->pattern, text, take_part, &split, route->origin))
        return -1;
    return flush(&split);
}

int pre_tokenize(stage_list *stages, struct span text, bool is_first, struct bpe *bpe, id_list *ids,
                 const struct origin *origin)
{
    struct route route = { stages, bpe, ids, origin, room_for(text) };

    return pass_on(&route, 0, text, is_first);
}
