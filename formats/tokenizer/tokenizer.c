#include "formats/tokenizer/tokenizer.h"

#include <stdlib.h>

#include "base/text.h"
#include "formats/download.h"
#include "formats/tokenizer/added_tokens.h"
#include "formats/tokenizer/bpe.h"
#include "formats/tokenizer/normalizer.h"
#include "formats/tokenizer/pre_tokenizer.h"

/* Each stage of a pre-tokenizer is a level of recursion. */
enum { MAX_STAGES = 256 };

/* In the order in which text passes through. */
struct tokenizer {
    struct added_tokens added_raw;
    struct normalizer normalizer;
    struct added_tokens added_normalized;
    struct pre_tokenizer pre;
    struct bpe bpe;
    struct post_processor post;

    struct vocabulary added_ids;
    struct arena arena;
};

struct reading {
    struct tokenizer *tokenizer;
    struct origin origin;
    json_object *parts; /* all but the model */
    uint32_t next_id;
};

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
        return text.bytes ? 0 : refuse_damaged(&reading->origin, "added token", json);
    struct added_token token = {
        .id = id_for_added(reading, text),
        .is_single_word = json_flag(json, "single_word", false),
        .strips_left = json_flag(json, "lstrip", false),
        .strips_right = json_flag(json, "rstrip", false),
    };
    if (is_normalized && normalize(&tokenizer->normalizer, &text, reading->origin.err))
        return -1;
    added_tokens_add(is_normalized ? &tokenizer->added_normalized : &tokenizer->added_raw, text,
                     token);
    return 0;
}

static int read_parts(struct reading *reading)
{
    struct tokenizer *tokenizer = reading->tokenizer;
    const struct origin *origin = &reading->origin;
    json_object *parts = reading->parts, *added = json_member(parts, "added_tokens");

    if (!tokenizer->bpe.vocabulary.count)
        return refuse(origin->err, "%s: has no vocabulary" DAMAGE_REMEDY, origin->path);
    if (normalizer_read(&tokenizer->normalizer, json_member(parts, "normalizer"), origin) ||
        pre_tokenizer_read(&tokenizer->pre, json_member(parts, "pre_tokenizer"), origin) ||
        post_processor_read(&tokenizer->post, json_member(parts, "post_processor"), origin))
        return -1;
    if (MAX(tokenizer->normalizer.steps.count, tokenizer->pre.stages.count) > MAX_STAGES)
        return refuse(origin->err, "%s: over the limit of %d normalizer or pre-tokenizer steps",
                      origin->path, MAX_STAGES);
    reading->next_id = tokenizer->bpe.vocabulary.count;
    for (size_t i = 0; i < json_length(added); i++)
        if (read_added_token(reading, json_object_array_get_idx(added, i)))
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
        return bpe_read(&reading->tokenizer->bpe, cursor, &reading->origin);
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

struct tokenizer *tokenizer_open(const char *path, struct error *err)
{
    struct tokenizer *tokenizer = allocate(1, sizeof *tokenizer);
    struct reading reading = {
        .tokenizer = tokenizer,
        .origin = { arena_printf(&tokenizer->arena, "%s", path), &tokenizer->arena, err },
        .parts = must(json_object_new_object()),
    };
    bool failed = json_visit_file(path, read_file, &reading, err) || read_parts(&reading);

    json_object_put(reading.parts);
    if (!failed)
        return tokenizer;
    tokenizer_close(tokenizer);
    return NULL;
}

void tokenizer_close(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    added_tokens_free(&tokenizer->added_raw);
    normalizer_free(&tokenizer->normalizer);
    added_tokens_free(&tokenizer->added_normalized);
    pre_tokenizer_free(&tokenizer->pre);
    bpe_free(&tokenizer->bpe);
    post_processor_free(&tokenizer->post);
    vocabulary_free(&tokenizer->added_ids);
    arena_free(&tokenizer->arena);
    free(tokenizer);
}

struct encoding {
    struct tokenizer *tokenizer;
    id_list *ids;
    struct error *err;
};

typedef int gap_encoder(struct encoding *encoding, struct span text, bool is_first);

static int encode_around(struct encoding *encoding, const struct added_tokens *tokens,
                         struct span text, bool is_first, gap_encoder *encode_gap)
{
    for (struct added_search search = { .text = text };; is_first = false) {
        added_tokens_next(tokens, &search);
        if (encode_gap(encoding, search.gap, is_first))
            return -1;
        if (search.id == NO_TOKEN)
            return 0;
        array_push(encoding->ids, search.id);
    }
}

static void encode_word(struct span word, void *context)
{
    struct encoding *encoding = context;

    bpe_encode(&encoding->tokenizer->bpe, word, encoding->ids);
}

static int encode_normalized(struct encoding *encoding, struct span text, bool is_first)
{
    struct word_sink sink = { encode_word, encoding, encoding->err };

    return pre_tokenize(&encoding->tokenizer->pre, text, is_first, &sink);
}

static int encode_raw(struct encoding *encoding, struct span text, bool is_first)
{
    struct tokenizer *tokenizer = encoding->tokenizer;

    if (normalize(&tokenizer->normalizer, &text, encoding->err))
        return -1;
    return encode_around(encoding, &tokenizer->added_normalized, text, is_first, encode_normalized);
}

int tokenizer_encode(struct tokenizer *tokenizer, struct span text, id_list *ids, struct error *err)
{
    struct encoding encoding = { tokenizer, ids, err };

    return encode_around(&encoding, &tokenizer->added_raw, text, true, encode_raw);
}

const struct post_processor *tokenizer_post_processor(const struct tokenizer *tokenizer)
{
    return &tokenizer->post;
}

uint32_t tokenizer_added_id(const struct tokenizer *tokenizer, const char *text)
{
    return vocabulary_get(&tokenizer->added_ids, span_of(text));
}
