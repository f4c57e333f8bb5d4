/* A compact hash table from byte strings, which it copies, to numbers. Starts zeroed. */
#pragma once

#include "formats/tokenizer/component.h"

struct vocabulary {
    struct buffer texts;
    struct vocabulary_slot *slots;
    size_t count, capacity;
};

/* NO_TOKEN if the text is absent. */
uint32_t vocabulary_get(const struct vocabulary *vocabulary, struct span text);

/* Replaces any earlier id. The empty text is never kept. */
void vocabulary_set(struct vocabulary *vocabulary, struct span text, uint32_t id);

void vocabulary_free(struct vocabulary *vocabulary);
