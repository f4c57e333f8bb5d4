#include "base/table.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"

struct table_slot {
    const char *key;
    const void *value;
};

/* Linear probing; the capacity is a power of two, and at most half of it is used. */
static struct table_slot *slot_for(const struct table *table, const char *key)
{
    size_t mask = table->capacity - 1;
    size_t i = XXH3_64bits(key, strlen(key)) & mask;

    while (table->slots[i].key && strcmp(table->slots[i].key, key) != 0)
        i = (i + 1) & mask;
    return &table->slots[i];
}

static void grow(struct table *table)
{
    struct table old = *table;

    table->capacity = MAX(2 * old.capacity, 64);
    table->slots = allocate(table->capacity, sizeof *table->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].key)
            *slot_for(table, old.slots[i].key) = old.slots[i];
    free(old.slots);
}

void *table_get(const struct table *table, const char *key)
{
    return table->count ? (void *)slot_for(table, key)->value : NULL;
}

void *table_add(struct table *table, const char *key, const void *value)
{
    if (2 * table->count >= table->capacity)
        grow(table);
    struct table_slot *slot = slot_for(table, key);
    if (slot->key)
        return (void *)slot->value;
    *slot = (struct table_slot){ key, value };
    table->count++;
    return NULL;
}

void table_free(struct table *table)
{
    free(table->slots);
    *table = (struct table){ 0 };
}
