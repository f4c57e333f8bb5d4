/* A hash table from strings to pointers. Starts zeroed; does not own its keys. */
#pragma once

#include <stddef.h>

struct table {
    struct table_slot *slots;
    size_t count, capacity;
};

/* NULL if the key is absent. */
void *table_get(const struct table *table, const char *key);

/* Adds a value, which is not NULL, and returns NULL; or returns the key's earlier value. */
void *table_add(struct table *table, const char *key, const void *value);

void table_free(struct table *table);
