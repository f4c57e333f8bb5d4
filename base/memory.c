#include "base/memory.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* AddressSanitizer sees an overrun only if each allocation has a block to itself. */
enum { ARENA_BLOCK_BYTES = HAS_SANITIZER ? 0 : 64 * 1024 };

struct arena_block {
    struct arena_block *next;
    size_t used, size;
    alignas(max_align_t) char bytes[];
};

static void (*out_of_memory)(void) = abort;

void on_out_of_memory(void (*handler)(void))
{
    out_of_memory = handler;
}

void *must(void *pointer)
{
    if (pointer)
        return pointer;
    out_of_memory();
    abort();
}

void *allocate(size_t count, size_t size)
{
    return must(calloc(MAX(count, 1), MAX(size, 1)));
}

float *allocate_floats(size_t count)
{
    enum { CACHE_LINE = 64 };
    size_t size = round_up(MAX(count, 1) * sizeof(float), CACHE_LINE);

    if (size < 16 * MIB)
        return must(aligned_alloc(CACHE_LINE, size));
    /* A matrix product strides across rows, which with small pages misses the TLB on each. */
    float *values = must(aligned_alloc(2 * MIB, round_up(size, 2 * MIB)));
    madvise(values, size - size % (2 * MIB), MADV_HUGEPAGE);
    return values;
}

void *array_grow(void *items, size_t count, size_t *capacity, size_t size)
{
    if (items && count < *capacity)
        return items;
    *capacity = MAX(2 * *capacity, 16);
    return must(reallocarray(items, *capacity, size));
}

void *arena_allocate(struct arena *arena, size_t count, size_t size)
{
    size_t bytes = round_up(count * size, alignof(max_align_t));
    struct arena_block *block = arena->blocks;

    if (!block || bytes > block->size - block->used) {
        size_t room = MAX(bytes, (size_t)ARENA_BLOCK_BYTES);
        block = allocate(1, sizeof *block + room);
        block->size = room;
        block->next = arena->blocks;
        arena->blocks = block;
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

void *arena_copy(struct arena *arena, const void *bytes, size_t size)
{
    return memcpy(arena_allocate(arena, size + 1, 1), bytes, size);
}

char *arena_printf(struct arena *arena, const char *format, ...)
{
    char *text;
    va_list args;

    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    char *copy = arena_copy(arena, must(length < 0 ? NULL : text), length);
    free(text);
    return copy;
}

void arena_free(struct arena *arena)
{
    while (arena->blocks) {
        struct arena_block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
}
