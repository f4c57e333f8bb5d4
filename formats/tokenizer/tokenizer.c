#include "formats/tokenizer/tokenizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/file.h"
#include "formats/download.h"
#include "formats/tokenizer/bpe.h"
#include "formats/tokenizer/stages.h"
#include "formats/tokenizer/tiktoken.h"

/* Each stage of a pre-tokenizer is a level of recursion. */
enum { MAX_STAGES = 256 };

/* Tokens that are cut out of the text whole, before it is split into words. */
struct added_token {
    uint32_t id;
    bool is_single_word, strips_left, strips_right;
};

struct added_tokens {
    ARRAY(struct added_token) all;
    struct vocabulary indexes; /* from a token's text to its place in `all` */
    ARRAY(size_t) sizes;       /* each that occurs, once */
    bool is_first_byte[256];
};

/* In the order in which text passes through. */
struct tokenizer {
    struct added_tokens added_raw;
    stage_list normalizer;
    struct added_tokens added_normalized;
    stage_list pre;
    struct bpe bpe;
    struct post_processor post;

    struct vocabulary added_ids;
    struct arena arena;
    struct origin origin;
};

struct reading {
    struct tokenizer *tokenizer;
    json_object *parts; /* all but the model */
    uint32_t next_id;
};

static bool append_special(id_list *side, json_object *piece, json_object *specials)
{
    const char *name = json_string(json_member(piece, "SpecialToken"), "id");
    json_object *ids = name ? json_member(json_member(specials, name), "ids") : NULL;

    for (size_t i = 0; i < json_length(ids); i++) {
        json_object *id = json_element(ids, i);
        if (!is_token_id(id))
            return false;
        array_push(side, json_object_get_int64(id));
    }
    return ids != NULL;
}

static int read_template(struct post_processor *post, json_object *json,
                         const struct origin *origin)
{
    json_object *pieces = json_member(json, "single");
    size_t texts = 0;

    if (post->before.count || post->after.count)
        return refuse_unsupported(origin, "second", "TemplateProcessing");
    for (size_t i = 0; i < json_length(pieces); i++) {
        json_object *piece = json_element(pieces, i);
        if (json_member(piece, "Sequence"))
            texts++;
        else if (!append_special(texts ? &post->after : &post->before, piece,
                                 json_member(json, "special_tokens")))
            return refuse_damaged(origin, "TemplateProcessing token", piece);
    }
    return texts == 1 ? 0 : refuse_unsupported(origin, "TemplateProcessing", json_compact(pieces));
}

static int read_post_processor(void *post, json_object *json, const struct origin *origin)
{
    const char *type = json_string(json, "type");

    if (text_is(type, "TemplateProcessing"))
        return read_template(post, json, origin);
    if (text_is(type, "ByteLevel")) /* it changes only offsets */
        return 0;
    return refuse_unsupported(origin, "post-processor", type);
}

static void added_tokens_add(struct added_tokens *tokens, struct span text,
                             struct added_token token)
{
    if (!text.size)
        return;
    vocabulary_set(&tokens->indexes, text, tokens->all.count);
    array_push(&tokens->all, token);
    tokens->is_first_byte[(uint8_t)text.bytes[0]] = true;
    for (size_t i = 0; i < tokens->sizes.count; i++)
        if (tokens->sizes.items[i] == text.size)
            return;
    array_push(&tokens->sizes, text.size);
}

static void added_tokens_free(struct added_tokens *tokens)
{
    free(tokens->all.items);
    free(tokens->sizes.items);
    vocabulary_free(&tokens->indexes);
}

/* The library ignores the id in the file: a token that the model lacks takes the next free one. */
static uint32_t id_for_added(struct reading *reading, struct span text)
{
    struct tokenizer *tokenizer = reading->tokenizer;
    uint32_t id = vocabulary_get(&tokenizer->added_ids, text);

    if (id == NO_TOKEN)
        id = vocabulary_get(&tokenizer->bpe.vocabulary, text);
    if (id == NO_TOKEN)
        id = reading->next_id++;
    vocabulary_set(&tokenizer->added_ids, text, id);
    return id;
}

static int read_added_token(struct reading *reading, json_object *json)
{
    struct tokenizer *tokenizer = reading->tokenizer;
    struct span text = json_span(json_member(json, "content"));
    bool is_normalized = json_flag(json, "normalized", false);

    if (!text.size)
        return text.bytes ? 0 : refuse_damaged(&tokenizer->origin, "added token", json);
    struct added_token token = {
        .id = id_for_added(reading, text),
        .is_single_word = json_flag(json, "single_word", false),
        .strips_left = json_flag(json, "lstrip", false),
        .strips_right = json_flag(json, "rstrip", false),
    };
    if (is_normalized && normalize(&tokenizer->normalizer, &text, &tokenizer->origin))
        return -1;
    added_tokens_add(is_normalized ? &tokenizer->added_normalized : &tokenizer->added_raw, text,
                     token);
    return 0;
}

static int read_parts(struct reading *reading)
{
    struct tokenizer *tokenizer = reading->tokenizer;
    const struct origin *origin = &tokenizer->origin;
    json_object *parts = reading->parts, *added = json_member(parts, "added_tokens");

    if (!tokenizer->bpe.vocabulary.entries.count)
        return refuse(origin->err, "%s: has no vocabulary" DAMAGE_REMEDY, origin->path);
    if (read_sequence(&tokenizer->normalizer, json_member(parts, "normalizer"), "normalizers",
                      read_normalizer, origin) ||
        read_sequence(&tokenizer->pre, json_member(parts, "pre_tokenizer"), "pretokenizers",
                      read_pre_tokenizer, origin) ||
        read_sequence(&tokenizer->post, json_member(parts, "post_processor"), "processors",
                      read_post_processor, origin))
        return -1;
    if (MAX(tokenizer->normalizer.count, tokenizer->pre.count) > MAX_STAGES)
        return refuse(origin->err, "%s: over the limit of %d normalizer or pre-tokenizer steps",
                      origin->path, MAX_STAGES);
    reading->next_id = tokenizer->bpe.vocabulary.entries.count;
    for (size_t i = 0; i < json_length(added); i++)
        if (read_added_token(reading, json_element(added, i)))
            return -1;
    return 0;
}

static int read_member(struct json_cursor *cursor, const char *key, void *context)
{
    static const char *const parts[] = { "added_tokens", "normalizer", "pre_tokenizer",
                                         "post_processor", NULL };
    struct reading *reading = context;
    json_object *value;

    if (text_is(key, "model"))
        return bpe_read(&reading->tokenizer->bpe, cursor, &reading->tokenizer->origin);
    if (!matches_any(key, parts))
        return json_skip(cursor);
    int status = json_take(cursor, JSON_MAX_TREE_BYTES, &value);
    json_object_object_add(reading->parts, key, value);
    return status;
}

static int read_file(struct json_cursor *cursor, void *reading)
{
    return json_walk_object(cursor, read_member, reading);
}

static int read_json(struct tokenizer *tokenizer)
{
    const struct origin *origin = &tokenizer->origin;
    struct reading reading = { tokenizer, .parts = must(json_object_new_object()) };
    bool failed =
        json_visit_file(origin->path, read_file, &reading, origin->err) || read_parts(&reading);

    json_object_put(reading.parts);
    return failed ? -1 : 0;
}

static int read_tiktoken(struct tokenizer *tokenizer)
{
    struct span specials[TIKTOKEN_SPECIALS];

    if (tiktoken_read(&tokenizer->bpe, &tokenizer->pre, specials, &tokenizer->origin))
        return -1;
    for (size_t i = 0; i < COUNT_OF(specials); i++) {
        uint32_t id = tokenizer->bpe.vocabulary.entries.count + i;
        vocabulary_set(&tokenizer->added_ids, specials[i], id);
        added_tokens_add(&tokenizer->added_raw, specials[i], (struct added_token){ .id = id });
    }
    return 0;
}

bool has_only_tiktoken(const char *folder)
{
    struct arena arena = { 0 };
    bool has_only = folder && !path_exists(arena_printf(&arena, "%s/tokenizer.json", folder)) &&
                    path_exists(arena_printf(&arena, "%s/" TIKTOKEN_NAME, folder));

    arena_free(&arena);
    return has_only;
}

const char *tokenizer_file_in(const char *folder)
{
    return has_only_tiktoken(folder) ? TIKTOKEN_NAME : "tokenizer.json";
}

struct tokenizer *tokenizer_open(const char *path, struct error *err)
{
    struct tokenizer *tokenizer = allocate(1, sizeof *tokenizer);

    tokenizer->origin =
        (struct origin){ arena_printf(&tokenizer->arena, "%s", path), &tokenizer->arena, err };
    if ((ends_with(path, TIKTOKEN_NAME) ? read_tiktoken(tokenizer) : read_json(tokenizer)) == 0)
        return tokenizer;
    tokenizer_close(tokenizer);
    return NULL;
}

void tokenizer_close(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    added_tokens_free(&tokenizer->added_raw);
    stages_free(&tokenizer->normalizer);
    added_tokens_free(&tokenizer->added_normalized);
    stages_free(&tokenizer->pre);
    bpe_free(&tokenizer->bpe);
    free(tokenizer->post.before.items);
    free(tokenizer->post.after.items);
    vocabulary_free(&tokenizer->added_ids);
    arena_free(&tokenizer->arena);
    free(tokenizer);
}

static bool is_space(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);

    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Unicode's \w: letters, marks, digits, letter numerals, connectors and the two joiners. */
static bool is_in_word(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);

    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || character == 0x200c || character == 0x200d;
}

static bool touches_word(struct span text, size_t begin, size_t end)
{
    return (begin && is_in_word(utf8_decode(text, utf8_start(text, begin - 1)))) ||
           (end < text.size && is_in_word(utf8_decode(text, end)));
}

/* The longest token that starts at `at`, or NULL. */
static const struct added_token *token_at(const struct added_tokens *tokens, struct span text,
                                          size_t at, size_t *end)
{
    const struct added_token *longest = NULL;

    *end = at + 1;
    if (!tokens->is_first_byte[(uint8_t)text.bytes[at]])
        return NULL;
    for (size_t i = 0; i < tokens->sizes.count; i++) {
        size_t stop = at + tokens->sizes.items[i];
        if (stop < *end || stop > text.size)
            continue;
        uint32_t index = vocabulary_get(&tokens->indexes, span_between(text, at, stop));
        if (index != NO_TOKEN) {
            longest = &tokens->all.items[index];
            *end = stop;
        }
    }
    return longest;
}

typedef int gap_encoder(struct tokenizer *tokenizer, struct span text, bool is_first, id_list *ids);

/* Cuts out the leftmost, longest added tokens, and passes on the ordinary text between them. */
static int encode_around(struct tokenizer *tokenizer, const struct added_tokens *tokens,
                         gap_encoder *encode_gap, struct span text, bool is_first, id_list *ids)
{
    size_t done = 0;

    for (size_t at = 0, end; at < text.size; at = end) {
        const struct added_token *token = token_at(tokens, text, at, &end);
        if (!token || (token->is_single_word && touches_word(text, at, end)))
            continue;
        size_t gap_end = MAX(at, done); /* the token before may have stripped further than `at` */
        while (token->strips_left && gap_end > done &&
               is_space(utf8_decode(text, utf8_start(text, gap_end - 1))))
            gap_end = utf8_start(text, gap_end - 1);
        if (encode_gap(tokenizer, span_between(text, done, gap_end), is_first, ids))
            return -1;
        array_push(ids, token->id);
        is_first = false;
        done = token->strips_right ? MAX(end, done) : end;
        while (token->strips_right && done < text.size && is_space(utf8_decode(text, done)))
            done = utf8_next(text, done);
    }
    return encode_gap(tokenizer, span_between(text, done, text.size), is_first, ids);
}

static int encode_normalized(struct tokenizer *tokenizer, struct span text, bool is_first,
                             id_list *ids)
{
    return pre_tokenize(&tokenizer->pre, text, is_first, &tokenizer->bpe, ids, &tokenizer->origin);
}

static int encode_raw(struct tokenizer *tokenizer, struct span text, bool is_first, id_list *ids)
{
    if (normalize(&tokenizer->normalizer, &text, &tokenizer->origin))
        return -1;
    return encode_around(tokenizer, &tokenizer->added_normalized, encode_normalized, text, is_first,
                         ids);
}

int tokenizer_encode(struct tokenizer *tokenizer, struct span text, id_list *ids, struct error *err)
{
    tokenizer->origin.err = err;
    return encode_around(tokenizer, &tokenizer->added_raw, encode_raw, text, true, ids);
}

const struct post_processor *tokenizer_post_processor(const struct tokenizer *tokenizer)
{
    return &tokenizer->post;
}

uint32_t tokenizer_added_id(const struct tokenizer *tokenizer, const char *text)
{
    return vocabulary_get(&tokenizer->added_ids, span_of(text));
}

uint32_t tokenizer_id(const struct tokenizer *tokenizer, const char *text)
{
    uint32_t id = tokenizer_added_id(tokenizer, text);
    return id == NO_TOKEN ? vocabulary_get(&tokenizer->bpe.vocabulary, span_of(text)) : id;
}
