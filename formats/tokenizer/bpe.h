/* The "model" of tokenizer.json, which turns a word into ids. */
#pragma once

#include "formats/tokenizer/merges.h"
#include "formats/tokenizer/vocabulary.h"

struct bpe {
    struct vocabulary vocabulary;
    struct merges merges;
    bool ignores_merges, fuses_unknown;
    uint32_t unknown;       /* NO_TOKEN: unknown characters are dropped */
    uint32_t byte_ids[256]; /* of <0xNN>; NO_TOKEN without byte fallback */
};

int bpe_read(struct bpe *bpe, struct json_cursor *cursor, const struct origin *origin);
void bpe_free(struct bpe *bpe);

/* Appends to `ids`. */
void bpe_encode(struct bpe *bpe, struct span word, id_list *ids);
