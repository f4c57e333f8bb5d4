/* Allocation. Jobs check their budget before they start, so running out is not an error that
 * callers handle: it goes to one handler, which does not return. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

#ifndef __has_feature
#define __has_feature(feature) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer) || \
    __has_feature(thread_sanitizer)
#define HAS_SANITIZER 1
#else
#define HAS_SANITIZER 0
#endif

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline uint64_t divide_up(uint64_t a, uint64_t b)
{
    return a / b + (a % b != 0);
}

static inline uint64_t round_up(uint64_t a, uint64_t multiple)
{
    return divide_up(a, multiple) * multiple;
}

/* The default handler is abort(). */
void on_out_of_memory(void (*handler)(void));

/* Returns `pointer`, the result of some library's allocation, unless it is NULL. */
void *must(void *pointer) __attribute__((returns_nonnull));

/* Zeroed; release with free(). */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));

/* Not zeroed. Aligned, so that vector code splits a row the same way in every run. */
float *allocate_floats(size_t count) __attribute__((returns_nonnull));

/* A growing array, which starts zeroed. Release `items` with free(). Pushing moves the items. */
#define ARRAY(type)             \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

#define array_push(array, ...)                                                       \
    ((array)->items = array_grow((array)->items, (array)->count, &(array)->capacity, \
                                 sizeof(__typeof__((array)->items[0]))),             \
     (array)->items[(array)->count] = (__VA_ARGS__), &(array)->items[(array)->count++])

void *array_grow(void *items, size_t count, size_t *capacity, size_t size)
    __attribute__((returns_nonnull));

/* Many small things with one lifetime. Starts zeroed. */
struct arena {
    struct arena_block *blocks;
};

void *arena_allocate(struct arena *arena, size_t count, size_t size);  /* zeroed */
void *arena_copy(struct arena *arena, const void *bytes, size_t size); /* and a NUL after them */
char *arena_printf(struct arena *arena, const char *format, ...) PRINTF_LIKE(2);
void arena_free(struct arena *arena);
