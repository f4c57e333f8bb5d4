/* Looking things up: by hash, and in a sorted array. */
#pragma once

#include "base/memory.h"

/* Finds the items of its owner's array by the hashes of their keys. Starts zeroed; release `slots`
 * with free(). */
struct hash_index {
    struct hash_slot {
        uint32_t hash;
        uint32_t place; /* the item's index plus 1; a free slot has 0 */
    } * slots;
    size_t capacity; /* a power of two */
};

/* Items are added in the order of their indexes. */
void hash_index_add(struct hash_index *index, uint32_t hash, size_t item);

/* Set `hash`, and zero the rest. */
struct hash_search {
    uint32_t hash;
    size_t steps, item;
};

/* Moves to the next item with that hash, by linear probing. The caller compares the keys. */
static inline bool hash_index_next(const struct hash_index *index, struct hash_search *search)
{
    while (index->slots) {
        struct hash_slot slot =
            index->slots[(search->hash + search->steps) & (index->capacity - 1)];
        if (!slot.place)
            break;
        search->steps++;
        search->item = slot.place - 1;
        if (slot.hash == search->hash)
            return true;
    }
    return false;
}

/* From strings to pointers. Starts zeroed; does not own its keys. */
struct table {
    struct table_entry *entries;
    size_t count, capacity;
    struct hash_index index;
};

/* NULL if the key is absent. */
void *table_get(const struct table *table, const char *key);

/* Adds a value, which is not NULL, and returns NULL; or returns the key's earlier value. */
void *table_add(struct table *table, const char *key, const void *value);

void table_free(struct table *table);

/* Binary search: the index of the last item whose `member`, a uint64_t that never falls from one
 * item to the next, is at most `value`. 0 if there is none. */
#define last_at_most(items, count, member, value) \
    last_key_at_most(&(items)->member, count, sizeof *(items), value)
size_t last_key_at_most(const uint64_t *first_key, size_t count, size_t stride, uint64_t value);
