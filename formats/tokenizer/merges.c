#include "formats/tokenizer/merges.h"

#include <stdlib.h>

#define NOWHERE UINT32_MAX

struct merge_rule {
    uint32_t left, right, merged;
    uint32_t rank; /* from 1; a free slot has 0 */
};

/* A word is a linked list. A symbol that its left neighbour has absorbed holds NO_TOKEN. */
struct symbol {
    uint32_t id, previous, next;
};

/* A merge of the symbol `at` with the next, as they were when it was noted. */
struct candidate {
    uint32_t rank, at, merged;
};

/* Fibonacci hashing, linear probing; the capacity is a power of two, at most half used. */
static struct merge_rule *rule_for(const struct merges *merges, uint32_t left, uint32_t right)
{
    for (size_t i = ((uint64_t)left << 20 ^ right) * 0x9e3779b97f4a7c15 >> 32;; i++) {
        struct merge_rule *rule = &merges->rules[i & (merges->capacity - 1)];
        if (!rule->rank || (rule->left == left && rule->right == right))
            return rule;
    }
}

static void grow(struct merges *merges)
{
    struct merges old = *merges;

    merges->capacity = MAX(2 * old.capacity, 64);
    merges->rules = allocate(merges->capacity, sizeof *merges->rules);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.rules[i].rank)
            *rule_for(merges, old.rules[i].left, old.rules[i].right) = old.rules[i];
    free(old.rules);
}

void merges_add(struct merges *merges, uint32_t left, uint32_t right, uint32_t merged)
{
    if (2 * merges->count >= merges->capacity)
        grow(merges);
    merges->count++;
    *rule_for(merges, left, right) = (struct merge_rule){ left, right, merged, merges->count };
}

void merges_free(struct merges *merges)
{
    free(merges->rules);
    free(merges->symbols.items);
    free(merges->heap.items);
}

static bool precedes(struct candidate a, struct candidate b)
{
    return a.rank != b.rank ? a.rank < b.rank : a.at < b.at;
}

static void push(struct merges *merges, struct candidate candidate)
{
    size_t i = merges->heap.count;

    array_push(&merges->heap, candidate);
    struct candidate *heap = merges->heap.items;
    for (; i && precedes(candidate, heap[(i - 1) / 2]); i = (i - 1) / 2)
        heap[i] = heap[(i - 1) / 2];
    heap[i] = candidate;
}

static struct candidate pop(struct merges *merges)
{
    size_t count = --merges->heap.count, i = 0;
    struct candidate *heap = merges->heap.items, best = heap[0], last = heap[count];

    for (size_t child; (child = 2 * i + 1) < count; i = child) {
        child += child + 1 < count && precedes(heap[child + 1], heap[child]);
        if (!precedes(heap[child], last))
            break;
        heap[i] = heap[child];
    }
    heap[i] = last;
    return best;
}

/* The rule that joins a symbol to the next, or NULL. */
static const struct merge_rule *rule_at(const struct merges *merges, uint32_t at)
{
    const struct symbol *symbols = merges->symbols.items;

    if (at == NOWHERE || symbols[at].id == NO_TOKEN || symbols[at].next == NOWHERE)
        return NULL;
    const struct merge_rule *rule = rule_for(merges, symbols[at].id, symbols[symbols[at].next].id);
    return rule->rank ? rule : NULL;
}

static void consider(struct merges *merges, uint32_t at)
{
    const struct merge_rule *rule = rule_at(merges, at);

    if (rule)
        push(merges, (struct candidate){ rule->rank, at, rule->merged });
}

static void join(struct merges *merges, struct candidate candidate)
{
    struct symbol *symbols = merges->symbols.items;
    struct symbol *left = &symbols[candidate.at], *right = &symbols[left->next];

    left->id = candidate.merged;
    left->next = right->next;
    right->id = NO_TOKEN;
    if (left->next != NOWHERE)
        symbols[left->next].previous = candidate.at;
    consider(merges, left->previous);
    consider(merges, candidate.at);
}

size_t merges_apply(struct merges *merges, uint32_t *ids, size_t count)
{
    if (!merges->count || count < 2)
        return count;
    merges->symbols.count = 0;
    for (uint32_t i = 0; i < count; i++)
        array_push(&merges->symbols,
                   (struct symbol){ ids[i], i ? i - 1 : NOWHERE, i + 1 < count ? i + 1 : NOWHERE });
    for (uint32_t i = 0; i < count; i++)
        consider(merges, i);
    while (merges->heap.count) {
        struct candidate best = pop(merges);
        const struct merge_rule *rule = rule_at(merges, best.at);
        if (rule && rule->merged == best.merged)
            join(merges, best);
    }
    count = 0;
    for (uint32_t at = 0; at != NOWHERE; at = merges->symbols.items[at].next)
        ids[count++] = merges->symbols.items[at].id;
    return count;
}
