/* Number formats by their textbook definitions. Nothing here is shared with the product. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* A pointer to each element of an array in turn. */
#define EACH(item, array) \
    for (__typeof__ (&(array)[0])(item) = (array); (item) < (array) + COUNT_OF(array); (item)++)

enum dtype { NO_DTYPE, BF16, F16, F32, E4M3, E5M2, E8M0, I8, U8, I32, I64, DTYPE_COUNT };

const char *dtype_name(enum dtype dtype); /* as in a safetensors header */
size_t dtype_bytes(enum dtype dtype);

double decode(enum dtype dtype, uint64_t code);

/* The nearest code, and on a tie the even one. Integers must be in range. */
uint64_t encode(enum dtype dtype, double value);

/* Element `i` of a little-endian array, at any alignment. */
uint64_t load_code(enum dtype dtype, const void *array, size_t i);
void store_code(enum dtype dtype, void *array, size_t i, uint64_t code);

/* SplitMix64, so that a seed means the same everywhere. */
uint64_t random_bits(uint64_t *state);
size_t random_below(uint64_t *state, size_t limit);
double random_between(uint64_t *state, double low, double high);
