#include "base/table.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static void put_slot(struct hash_index *index, struct hash_slot slot)
{
    size_t mask = index->capacity - 1, at = slot.hash & mask;

    while (index->slots[at].place)
        at = (at + 1) & mask;
    index->slots[at] = slot;
}

static void grow(struct hash_index *index)
{
    struct hash_index old = *index;

    index->capacity = MAX(2 * old.capacity, 64);
    index->slots = allocate(index->capacity, sizeof *index->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].place)
            put_slot(index, old.slots[i]);
    free(old.slots);
}

void hash_index_add(struct hash_index *index, uint32_t hash, size_t item)
{
    if (8 * item >= 5 * index->capacity) /* runs of used slots grow long in a fuller table */
        grow(index);
    put_slot(index, (struct hash_slot){ hash, item + 1 });
}

struct table_entry {
    const char *key;
    const void *value;
};

static uint32_t hash_of(const char *key)
{
    return XXH3_64bits(key, strlen(key));
}

void *table_get(const struct table *table, const char *key)
{
    if (!table->count)
        return NULL;
    struct hash_search search = { .hash = hash_of(key) };

    while (hash_index_next(&table->index, &search))
        if (strcmp(table->entries[search.item].key, key) == 0)
            return (void *)table->entries[search.item].value;
    return NULL;
}

void *table_add(struct table *table, const char *key, const void *value)
{
    void *earlier = table_get(table, key);

    if (earlier)
        return earlier;
    hash_index_add(&table->index, hash_of(key), table->count);
    table->entries =
        array_grow(table->entries, table->count, &table->capacity, sizeof *table->entries);
    table->entries[table->count++] = (struct table_entry){ key, value };
    return NULL;
}

void table_free(struct table *table)
{
    free(table->index.slots);
    free(table->entries);
    *table = (struct table){ 0 };
}

size_t last_key_at_most(const uint64_t *first_key, size_t count, size_t stride, uint64_t value)
{
    size_t low = 0, high = count;

    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        const uint64_t *key = (const uint64_t *)((const char *)first_key + middle * stride);
        if (*key <= value)
            low = middle;
        else
            high = middle;
    }
    return low;
}
