/* The vocabulary and the merges are most of the file, so they are walked and never made a tree. */
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "formats/download.h"
#include "formats/tokenizer/bpe.h"

enum { MAX_ENTRY_BYTES = 64 * 1024 };

struct reading {
    struct bpe *bpe;
    const struct origin *origin;
    json_object *unknown;
    bool has_byte_fallback;
    size_t early_merges; /* their offset, if they come before the vocabulary */
    struct buffer joined;
};

static int read_entry(struct json_cursor *cursor, struct reading *reading)
{
    json_object *token, *id = NULL;
    int status = json_take(cursor, MAX_ENTRY_BYTES, &token);

    if (!status && json_accept(cursor, ':'))
        status = json_take(cursor, MAX_ENTRY_BYTES, &id);
    if (!status && json_span(token).bytes && is_token_id(id))
        vocabulary_set(&reading->bpe->vocabulary, json_span(token), json_object_get_int64(id));
    else if (!status)
        status = refuse_damaged(reading->origin, "vocab entry", token);
    json_object_put(token);
    json_object_put(id);
    return status;
}

/* Not json_walk_object(), whose keys cannot hold NUL: a token can. */
static int read_vocabulary(struct json_cursor *cursor, struct reading *reading)
{
    if (!json_accept(cursor, '{')) /* only that model lists its tokens in an array */
        return refuse_unsupported(reading->origin, "model", "Unigram");
    do {
        if (read_entry(cursor, reading))
            return -1;
    } while (json_accept(cursor, ','));
    if (!json_accept(cursor, '}'))
        return refuse(cursor->err, "%s: bad JSON at byte %zu, in vocab" DAMAGE_REMEDY, cursor->path,
                      cursor->at);
    return 0;
}

/* Older files spell a merge "a b", newer ones ["a", "b"]. */
static bool split_merge(json_object *merge, struct span *left, struct span *right)
{
    struct span both = json_span(merge);
    const char *space = both.bytes ? memchr(both.bytes, ' ', both.size) : NULL;

    if (space) {
        *left = span_between(both, 0, space - both.bytes);
        *right = span_between(both, left->size + 1, both.size);
        return true;
    }
    if (json_length(merge) != 2)
        return false;
    *left = json_span(json_object_array_get_idx(merge, 0));
    *right = json_span(json_object_array_get_idx(merge, 1));
    return left->bytes && right->bytes;
}

static bool add_merge(struct reading *reading, struct span left, struct span right)
{
    const struct vocabulary *vocabulary = &reading->bpe->vocabulary;

    reading->joined.size = 0;
    buffer_append(&reading->joined, left);
    buffer_append(&reading->joined, right);
    uint32_t left_id = vocabulary_get(vocabulary, left);
    uint32_t right_id = vocabulary_get(vocabulary, right);
    uint32_t merged = vocabulary_get(vocabulary, buffer_span(&reading->joined));
    if (left_id == NO_TOKEN || right_id == NO_TOKEN || merged == NO_TOKEN)
        return false;
    merges_add(&reading->bpe->merges, left_id, right_id, merged);
    return true;
}

static int read_merge(struct json_cursor *cursor, void *context)
{
    struct reading *reading = context;
    struct span left, right;
    json_object *merge;
    int status = json_take(cursor, MAX_ENTRY_BYTES, &merge);

    if (!status && !(split_merge(merge, &left, &right) && add_merge(reading, left, right)))
        status = refuse_damaged(reading->origin, "merge", merge);
    json_object_put(merge);
    return status;
}

static int skip_merge(struct json_cursor *cursor, void *context)
{
    (void)context;
    return json_skip(cursor);
}

/* Null, "" and 0 all turn an option off. */
static int read_option(struct reading *reading, const char *key, json_object *value)
{
    bool is_on = json_object_get_boolean(value);

    if (text_is(key, "type")) {
        if (!text_is(json_text(value), "BPE"))
            return refuse_unsupported(reading->origin, "model", json_text(value));
    } else if (text_is(key, "unk_token")) {
        json_object_put(reading->unknown);
        reading->unknown = json_object_get(value);
    } else if (text_is(key, "fuse_unk")) {
        reading->bpe->fuses_unknown = is_on;
    } else if (text_is(key, "byte_fallback")) {
        reading->has_byte_fallback = is_on;
    } else if (text_is(key, "ignore_merges")) {
        reading->bpe->ignores_merges = is_on;
    } else if (is_on) {
        return refuse_unsupported(reading->origin, "BPE option", key);
    }
    return 0;
}

static int read_member(struct json_cursor *cursor, const char *key, void *context)
{
    struct reading *reading = context;
    json_object *value;

    if (text_is(key, "vocab"))
        return read_vocabulary(cursor, reading);
    if (text_is(key, "merges") && reading->bpe->vocabulary.count)
        return json_walk_array(cursor, read_merge, reading);
    if (text_is(key, "merges")) {
        reading->early_merges = cursor->at;
        return json_walk_array(cursor, skip_merge, NULL);
    }
    int status = json_take(cursor, MAX_ENTRY_BYTES, &value) || read_option(reading, key, value);
    json_object_put(value);
    return -status;
}

static int read_early_merges(struct json_cursor cursor, struct reading *reading)
{
    cursor.at = reading->early_merges;
    return cursor.at ? json_walk_array(&cursor, read_merge, reading) : 0;
}

static void find_fallbacks(const struct reading *reading)
{
    struct bpe *bpe = reading->bpe;
    struct span unknown = json_span(reading->unknown);

    for (unsigned byte = 0; byte < COUNT_OF(bpe->byte_ids); byte++) {
        char name[8];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        bpe->byte_ids[byte] =
            reading->has_byte_fallback ? vocabulary_get(&bpe->vocabulary, span_of(name)) : NO_TOKEN;
    }
    /* A byte-level file may name one that it lacks, since it never needs it. */
    bpe->unknown = unknown.bytes ? vocabulary_get(&bpe->vocabulary, unknown) : NO_TOKEN;
}

int bpe_read(struct bpe *bpe, struct json_cursor *cursor, const struct origin *origin)
{
    struct reading reading = { .bpe = bpe, .origin = origin };
    bool failed =
        json_walk_object(cursor, read_member, &reading) || read_early_merges(*cursor, &reading);

    find_fallbacks(&reading);
    json_object_put(reading.unknown);
    free(reading.joined.bytes);
    return failed ? -1 : 0;
}
