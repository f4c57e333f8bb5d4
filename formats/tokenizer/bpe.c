#include "formats/tokenizer/bpe.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "formats/download.h"

struct vocabulary_entry {
    uint32_t offset, size; /* in `texts` */
    uint32_t id;
};

static struct vocabulary_entry *entry_for(const struct vocabulary *vocabulary, struct span text)
{
    struct hash_search search = { .hash = XXH3_64bits(text.bytes, text.size) };

    while (hash_index_next(&vocabulary->index, &search)) {
        struct vocabulary_entry *entry = &vocabulary->entries.items[search.item];
        if (entry->size == text.size &&
            memcmp(vocabulary->texts.bytes + entry->offset, text.bytes, text.size) == 0)
            return entry;
    }
    return NULL;
}

uint32_t vocabulary_get(const struct vocabulary *vocabulary, struct span text)
{
    const struct vocabulary_entry *entry = entry_for(vocabulary, text);
    return entry ? entry->id : NO_TOKEN;
}

void vocabulary_set(struct vocabulary *vocabulary, struct span text, uint32_t id)
{
    struct vocabulary_entry *earlier = entry_for(vocabulary, text);

    if (earlier) {
        earlier->id = id;
        return;
    }
    hash_index_add(&vocabulary->index, XXH3_64bits(text.bytes, text.size),
                   vocabulary->entries.count);
    array_push(&vocabulary->entries,
               (struct vocabulary_entry){ vocabulary->texts.size, text.size, id });
    buffer_append(&vocabulary->texts, text);
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    free(vocabulary->texts.bytes);
    free(vocabulary->entries.items);
    free(vocabulary->index.slots);
}

#define NOWHERE UINT32_MAX

/* A word is a linked list. A symbol that its left neighbour has absorbed holds NO_TOKEN. */
struct symbol {
    uint32_t id, previous, next;
};

/* A merge of the symbol `at` with the next, as they were when it was noted. */
struct candidate {
    uint32_t rank, at, merged;
};

struct merge_rule {
    uint32_t left, right, merged;
};

/* Fibonacci hashing */
static uint32_t hash_of_pair(uint32_t left, uint32_t right)
{
    return ((uint64_t)left << 20 ^ right) * 0x9e3779b97f4a7c15 >> 32;
}

static struct merge_rule *rule_for(const struct bpe *bpe, uint32_t left, uint32_t right)
{
    struct hash_search search = { .hash = hash_of_pair(left, right) };

    while (hash_index_next(&bpe->rule_index, &search)) {
        struct merge_rule *rule = &bpe->rules.items[search.item];
        if (rule->left == left && rule->right == right)
            return rule;
    }
    return NULL;
}

static bool precedes(struct candidate a, struct candidate b)
{
    return a.rank != b.rank ? a.rank < b.rank : a.at < b.at;
}

static void push(struct bpe *bpe, struct candidate candidate)
{
    size_t i = bpe->heap.count;

    array_push(&bpe->heap, candidate);
    struct candidate *heap = bpe->heap.items;
    for (; i && precedes(candidate, heap[(i - 1) / 2]); i = (i - 1) / 2)
        heap[i] = heap[(i - 1) / 2];
    heap[i] = candidate;
}

static struct candidate pop(struct bpe *bpe)
{
    size_t count = --bpe->heap.count, i = 0;
    struct candidate *heap = bpe->heap.items, best = heap[0], last = heap[count];

    for (size_t child; (child = 2 * i + 1) < count; i = child) {
        if (child + 1 < count && precedes(heap[child + 1], heap[child]))
            child++;
        if (!precedes(heap[child], last))
            break;
        heap[i] = heap[child];
    }
    heap[i] = last;
    return best;
}

/* What joins a symbol to the next; `merged` is NO_TOKEN if nothing does. */
static struct candidate candidate_at(const struct bpe *bpe, uint32_t at)
{
    static const struct candidate none = { .merged = NO_TOKEN };
    const struct symbol *symbols = bpe->symbols.items;

    if (at == NOWHERE || symbols[at].id == NO_TOKEN || symbols[at].next == NOWHERE)
        return none;
    const struct symbol *right = &symbols[symbols[at].next];
    if (bpe->is_tiktoken) { /* a symbol's place is that of its first byte */
        struct span both = span_between(bpe->word, at, MIN(right->next, bpe->word.size));
        uint32_t id = vocabulary_get(&bpe->vocabulary, both);
        return (struct candidate){ id, at, id };
    }
    const struct merge_rule *rule = rule_for(bpe, symbols[at].id, right->id);
    return rule ? (struct candidate){ rule - bpe->rules.items, at, rule->merged } : none;
}

static void consider(struct bpe *bpe, uint32_t at)
{
    struct candidate candidate = candidate_at(bpe, at);

    if (candidate.merged != NO_TOKEN)
        push(bpe, candidate);
}

static void join(struct bpe *bpe, struct candidate candidate)
{
    struct symbol *symbols = bpe->symbols.items;
    struct symbol *left = &symbols[candidate.at], *right = &symbols[left->next];

    left->id = candidate.merged;
    left->next = right->next;
    right->id = NO_TOKEN;
    if (left->next != NOWHERE)
        symbols[left->next].previous = candidate.at;
    consider(bpe, left->previous);
    consider(bpe, candidate.at);
}

/* Merges `ids` in place, and yields how many are left. */
static size_t merge(struct bpe *bpe, uint32_t *ids, size_t count)
{
    if (count < 2)
        return count;
    bpe->symbols.count = 0;
    for (uint32_t i = 0; i < count; i++)
        array_push(&bpe->symbols,
                   (struct symbol){ ids[i], i ? i - 1 : NOWHERE, i + 1 < count ? i + 1 : NOWHERE });
    for (uint32_t i = 0; i < count; i++)
        consider(bpe, i);
    while (bpe->heap.count) {
        struct candidate best = pop(bpe);
        if (candidate_at(bpe, best.at).merged == best.merged)
            join(bpe, best);
    }
    count = 0;
    for (uint32_t at = 0; at != NOWHERE; at = bpe->symbols.items[at].next)
        ids[count++] = bpe->symbols.items[at].id;
    return count;
}

static bool append_as_bytes(const struct bpe *bpe, struct span letter, id_list *ids)
{
    for (size_t i = 0; i < letter.size; i++)
        if (bpe->byte_ids[(uint8_t)letter.bytes[i]] == NO_TOKEN)
            return false;
    for (size_t i = 0; i < letter.size; i++)
        array_push(ids, bpe->byte_ids[(uint8_t)letter.bytes[i]]);
    return true;
}

/* As in the tokenizers library, an unknown character is held back until the next known one, so
 * bytes that follow it get ahead of it. */
static void append_letters(const struct bpe *bpe, struct span word, id_list *ids)
{
    bool owes_unknown = false;

    for (size_t at = 0, end; at < word.size; at = end) {
        end = utf8_next(word, at);
        struct span letter = span_between(word, at, end);
        uint32_t id = vocabulary_get(&bpe->vocabulary, letter);
        bool is_known = id != NO_TOKEN;
        if (!is_known && (append_as_bytes(bpe, letter, ids) || bpe->unknown == NO_TOKEN))
            continue;
        if (owes_unknown && (is_known || !bpe->fuses_unknown))
            array_push(ids, bpe->unknown);
        if (is_known)
            array_push(ids, id);
        owes_unknown = !is_known;
    }
    if (owes_unknown)
        array_push(ids, bpe->unknown);
}

void bpe_encode(struct bpe *bpe, struct span word, id_list *ids)
{
    uint32_t whole = bpe->ignores_merges ? vocabulary_get(&bpe->vocabulary, word) : NO_TOKEN;
    size_t first = ids->count;

    bpe->word = word;
    if (whole != NO_TOKEN)
        array_push(ids, whole);
    else if (bpe->is_tiktoken)
        append_as_bytes(bpe, word, ids);
    else
        append_letters(bpe, word, ids);
    if (ids->count > first)
        ids->count = first + merge(bpe, ids->items + first, ids->count - first);
}

void bpe_free(struct bpe *bpe)
{
    vocabulary_free(&bpe->vocabulary);
    free(bpe->rules.items);
    free(bpe->rule_index.slots);
    free(bpe->symbols.items);
    free(bpe->heap.items);
}

/* The vocabulary and the merges are most of the file, so they are walked and never made a tree. */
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
    *left = json_span(json_element(merge, 0));
    *right = json_span(json_element(merge, 1));
    return left->bytes && right->bytes;
}

static bool add_merge(struct reading *reading, struct span left, struct span right)
{
    struct bpe *bpe = reading->bpe;

    reading->joined.size = 0;
    buffer_append(&reading->joined, left);
    buffer_append(&reading->joined, right);
    uint32_t left_id = vocabulary_get(&bpe->vocabulary, left);
    uint32_t right_id = vocabulary_get(&bpe->vocabulary, right);
    uint32_t merged = vocabulary_get(&bpe->vocabulary, buffer_span(&reading->joined));
    if (left_id == NO_TOKEN || right_id == NO_TOKEN || merged == NO_TOKEN)
        return false;
    struct merge_rule *earlier = rule_for(bpe, left_id, right_id);
    if (earlier) /* the later rank counts */
        earlier->left = NO_TOKEN;
    hash_index_add(&bpe->rule_index, hash_of_pair(left_id, right_id), bpe->rules.count);
    array_push(&bpe->rules, (struct merge_rule){ left_id, right_id, merged });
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
    if (text_is(key, "merges") && reading->bpe->vocabulary.entries.count)
        return json_walk_array(cursor, read_merge, reading);
    if (text_is(key, "merges")) {
        reading->early_merges = cursor->at;
        return json_walk_array(cursor, skip_merge, NULL);
    }
    bool failed = json_take(cursor, MAX_ENTRY_BYTES, &value) || read_option(reading, key, value);
    json_object_put(value);
    return failed ? -1 : 0;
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
