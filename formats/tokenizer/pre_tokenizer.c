#include "formats/tokenizer/pre_tokenizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "formats/tokenizer/regex.h"

#define GPT2_WORDS \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* What a split does with its matches. */
enum behavior { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS };
static const char *const behaviors[] = { "Isolated", "Removed", "MergedWithPrevious",
                                         "MergedWithNext", "Contiguous" };

/* Each pre-tokenizer is one or more of these. */
struct stage {
    enum { STAGE_SPLIT, STAGE_MARK_SPACES, STAGE_PREFIX, STAGE_SPELL_BYTES } kind;
    struct regex *pattern;
    enum behavior behavior;
    bool is_inverted, is_for_first_only;
    struct span mark;
    struct buffer result;
};

static int add_split(struct pre_tokenizer *pre, struct regex *pattern, enum behavior behavior,
                     bool is_inverted)
{
    array_push(&pre->stages, (struct stage){ .kind = STAGE_SPLIT,
                                             .pattern = pattern,
                                             .behavior = behavior,
                                             .is_inverted = is_inverted });
    return pattern ? 0 : -1;
}

static int read_split(struct pre_tokenizer *pre, json_object *json, const struct origin *origin)
{
    const char *behavior = json_string(json, "behavior");

    for (size_t i = 0; i < COUNT_OF(behaviors); i++)
        if (text_is(behavior, behaviors[i]))
            return add_split(pre, regex_read(origin, json_member(json, "pattern")), i,
                             json_flag(json, "invert", false));
    return refuse_unsupported(origin, "Split behavior", behavior);
}

static int read_byte_level(struct pre_tokenizer *pre, json_object *json,
                           const struct origin *origin)
{
    if (json_flag(json, "add_prefix_space", true))
        array_push(&pre->stages, (struct stage){ .kind = STAGE_PREFIX, .mark = span_of(" ") });
    if (json_flag(json, "use_regex", true) &&
        add_split(pre, regex_compile(origin, GPT2_WORDS), ISOLATED, false))
        return -1;
    array_push(&pre->stages, (struct stage){ .kind = STAGE_SPELL_BYTES });
    return 0;
}

static int read_metaspace(struct pre_tokenizer *pre, json_object *json, const struct origin *origin)
{
    const char *scheme = json_string(json, "prepend_scheme");
    struct span mark;

    if (!scheme)
        scheme = json_flag(json, "add_prefix_space", true) ? "always" : "never";
    if (keep_string(origin, json, "replacement", &mark))
        return -1;
    array_push(&pre->stages, (struct stage){ .kind = STAGE_MARK_SPACES, .mark = mark });
    if (text_is(scheme, "always") || text_is(scheme, "first"))
        array_push(&pre->stages, (struct stage){ .kind = STAGE_PREFIX,
                                                 .mark = mark,
                                                 .is_for_first_only = text_is(scheme, "first") });
    else if (!text_is(scheme, "never"))
        return refuse_unsupported(origin, "prepend_scheme", scheme);
    if (json_flag(json, "split", true))
        return add_split(pre, regex_literal(origin, mark), MERGED_WITH_NEXT, false);
    return 0;
}

int pre_tokenizer_add(void *pre, json_object *json, const struct origin *origin)
{
    const char *type = json_string(json, "type");

    if (text_is(type, "Split"))
        return read_split(pre, json, origin);
    if (text_is(type, "ByteLevel"))
        return read_byte_level(pre, json, origin);
    if (text_is(type, "Metaspace"))
        return read_metaspace(pre, json, origin);
    if (text_is(type, "Digits"))
        return add_split(pre, regex_compile(origin, "\\p{N}"),
                         json_flag(json, "individual_digits", false) ? ISOLATED : CONTIGUOUS,
                         false);
    return refuse_unsupported(origin, "pre-tokenizer", type);
}

void pre_tokenizer_free(struct pre_tokenizer *pre)
{
    for (size_t i = 0; i < pre->stages.count; i++) {
        regex_free(pre->stages.items[i].pattern);
        free(pre->stages.items[i].result.bytes);
    }
    free(pre->stages.items);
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

/* Stops early once the result is over `room`. */
static struct span rewrite(struct stage *stage, struct span text, bool is_first, size_t room)
{
    stage->result.size = 0;
    if (stage->kind == STAGE_SPELL_BYTES) {
        spell_bytes(&stage->result, text);
    } else if (stage->kind == STAGE_MARK_SPACES) {
        for (size_t i = 0; i < text.size && stage->result.size <= room; i++)
            buffer_append(&stage->result,
                          text.bytes[i] == ' ' ? stage->mark : span_between(text, i, i + 1));
    } else {
        if ((is_first || !stage->is_for_first_only) && !span_starts_with(text, stage->mark))
            buffer_append(&stage->result, stage->mark);
        buffer_append(&stage->result, text);
    }
    return buffer_span(&stage->result);
}

/* One text's way through the stages. */
struct route {
    struct pre_tokenizer *pre;
    struct bpe *bpe;
    id_list *ids;
    struct growth growth;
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
    const struct stage *stage = &split->route->pre->stages.items[split->index];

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
    if (index == route->pre->stages.count) {
        bpe_encode(route->bpe, text, route->ids);
        return 0;
    }
    struct stage *stage = &route->pre->stages.items[index];
    if (stage->kind != STAGE_SPLIT) {
        struct span result = rewrite(stage, text, is_first, text.size + route->growth.room);
        size_t added = result.size - MIN(result.size, text.size);
        return growth_take(&route->growth, added) ? -1
                                                  : pass_on(route, index + 1, result, is_first);
    }

    struct splitting split = {
        route, index, is_first ? text.bytes : NULL, { text.bytes, 0 }, false
    };
    if (regex_scan(stage->pattern, text, take_part, &split, route->growth.origin))
        return -1;
    return flush(&split);
}

int pre_tokenize(struct pre_tokenizer *pre, struct span text, bool is_first, struct bpe *bpe,
                 id_list *ids, const struct origin *origin)
{
    struct route route = { pre, bpe, ids, growth_for(text, origin) };

    return pass_on(&route, 0, text, is_first);
}
