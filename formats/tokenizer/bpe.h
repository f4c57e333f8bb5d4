/* Turns a word into ids by byte-pair merging, and reads the "model" of tokenizer.json. */
#pragma once

#include "base/table.h"
#include "formats/tokenizer/component.h"

/* From byte strings, which it copies, to numbers. Starts zeroed. */
struct vocabulary {
    struct buffer texts;
    ARRAY(struct vocabulary_entry) entries;
    struct hash_index index;
};

/* NO_TOKEN if the text is absent. */
uint32_t vocabulary_get(const struct vocabulary *vocabulary, struct span text);

/* Replaces any earlier id.  */
void vocabulary_set(struct vocabulary *vocabulary, struct span text, uint32_t id);
void vocabulary_free(struct vocabulary *vocabulary);

struct bpe {
    struct vocabulary vocabulary;
    ARRAY(struct merge_rule) rules; /* an earlier one applies before a later one */
    struct hash_index rule_index;
    bool ignores_merges, fuses_unknown;
    bool is_tiktoken; /* no rules: a word starts as bytes, and the join with the least id is next */
    uint32_t unknown; /* NO_TOKEN: unknown characters are dropped */
    uint32_t byte_ids[256]; /* of <0xNN>, or tiktoken's bytes; NO_TOKEN without byte fallback */

    /* Reused from word to word. */
    struct span word;
    ARRAY(struct symbol) symbols;
    ARRAY(struct candidate) heap;
};

int bpe_read(struct bpe *bpe, struct json_cursor *cursor, const struct origin *origin);
void bpe_free(struct bpe *bpe);

/* Appends to `ids`, in O(n log n). */
void bpe_encode(struct bpe *bpe, struct span word, id_list *ids);
