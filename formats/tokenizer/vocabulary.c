#include "formats/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct vocabulary_slot {
    uint32_t offset, size; /* in `texts`; a free slot has size 0 */
    uint32_t id;
};

static struct span text_of(const struct vocabulary *vocabulary, const struct vocabulary_slot *slot)
{
    return (struct span){ vocabulary->texts.bytes + slot->offset, slot->size };
}

/* Linear probing; the capacity is a power of two, and at most half of it is used. */
static struct vocabulary_slot *slot_for(const struct vocabulary *vocabulary, struct span text)
{
    for (size_t i = XXH3_64bits(text.bytes, text.size);; i++) {
        struct vocabulary_slot *slot = &vocabulary->slots[i & (vocabulary->capacity - 1)];
        if (!slot->size ||
            (slot->size == text.size && span_starts_with(text, text_of(vocabulary, slot))))
            return slot;
    }
}

static void grow(struct vocabulary *vocabulary)
{
    struct vocabulary old = *vocabulary;

    vocabulary->capacity = MAX(2 * old.capacity, 64);
    vocabulary->slots = allocate(vocabulary->capacity, sizeof *vocabulary->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].size)
            *slot_for(vocabulary, text_of(&old, &old.slots[i])) = old.slots[i];
    free(old.slots);
}

uint32_t vocabulary_get(const struct vocabulary *vocabulary, struct span text)
{
    const struct vocabulary_slot *slot = vocabulary->count ? slot_for(vocabulary, text) : NULL;
    return slot && slot->size ? slot->id : NO_TOKEN;
}

void vocabulary_set(struct vocabulary *vocabulary, struct span text, uint32_t id)
{
    if (2 * vocabulary->count >= vocabulary->capacity)
        grow(vocabulary);
    struct vocabulary_slot *slot = slot_for(vocabulary, text);
    if (!slot->size) {
        *slot = (struct vocabulary_slot){ .offset = vocabulary->texts.size, .size = text.size };
        buffer_append(&vocabulary->texts, text);
        vocabulary->count++;
    }
    slot->id = id;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    free(vocabulary->texts.bytes);
    free(vocabulary->slots);
}
