/* Byte-pair merging: the ranked rules, and their use on one word. Starts zeroed. */
#pragma once

#include "formats/tokenizer/component.h"

struct merges {
    struct merge_rule *rules;
    size_t count, capacity;

    /* Reused from word to word. */
    ARRAY(struct symbol) symbols;
    ARRAY(struct candidate) heap;
};

/* An earlier rule applies before a later one. */
void merges_add(struct merges *merges, uint32_t left, uint32_t right, uint32_t merged);

/* Merges `ids` in place, in O(n log n), and yields how many are left. */
size_t merges_apply(struct merges *merges, uint32_t *ids, size_t count);

void merges_free(struct merges *merges);
