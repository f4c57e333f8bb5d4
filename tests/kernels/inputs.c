#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "tests/kernels/check.h"

enum { MOST_VALUES = 1 << 19, RANDOM_VALUES = 4096, LEAST_CODES = 1024 };

static void add_code(struct array *array, uint64_t code)
{
    store_code(array->dtype, array->bytes, array->count++, code);
}

static void add_float(struct array *array, const struct kernel *kernel, float value)
{
    if (isfinite(value) || !kernel->needs_finite)
        add_code(array, encode(F32, value));
}

static void add_ties(struct array *array, const struct kernel *kernel, float scale)
{
    enum dtype dtype = kernel->out;

    for (uint64_t code = 0; code >> 8 * dtype_bytes(dtype) == 0; code++) {
        double value = decode(dtype, code), next = decode(dtype, code + 1);
        if (!isfinite(next)) /* the tie that decides overflow */
            next = 2 * value - decode(dtype, code - 1);
        float tie = (float)((value + next) / 2 * scale);
        add_float(array, kernel, (float)value * scale);
        add_float(array, kernel, tie);
        add_float(array, kernel, nextafterf(tie, INFINITY));
        add_float(array, kernel, nextafterf(tie, -INFINITY));
    }
}

static void add_floats(struct array *array, const struct kernel *kernel, uint64_t *seed)
{
    static const float extremes[] = { 0, FLT_TRUE_MIN, FLT_MIN, FLT_MAX, INFINITY };
    static const uint32_t nans[] = { 0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff };

    EACH (extreme, extremes) {
        add_float(array, kernel, *extreme);
        add_float(array, kernel, -*extreme);
    }
    for (size_t i = 0; i < COUNT_OF(nans) && !kernel->needs_finite; i++)
        add_code(array, nans[i]);
    for (int i = 0; i < RANDOM_VALUES; i++)
        add_float(array, kernel, (float)decode(F32, random_bits(seed)));
}

static void shuffle(struct array *array, uint64_t *seed)
{
    for (size_t i = array->count; i > 1; i--) {
        size_t other = random_below(seed, i);
        uint64_t code = load_code(array->dtype, array->bytes, other);
        store_code(array->dtype, array->bytes, other, load_code(array->dtype, array->bytes, i - 1));
        store_code(array->dtype, array->bytes, i - 1, code);
    }
}

struct array inputs_for(const struct kernel *kernel, float scale)
{
    struct array array = { kernel->in, 0, calloc(MOST_VALUES, dtype_bytes(kernel->in)) };
    uint64_t seed = 1;

    if (!array.bytes)
        abort();
    if (kernel->in == F32 && kernel->out != F32)
        add_ties(&array, kernel, scale);
    if (kernel->in == F32)
        add_floats(&array, kernel, &seed);
    else
        while (array.count < LEAST_CODES || array.count >> 8 * dtype_bytes(kernel->in) == 0)
            add_code(&array, array.count);
    shuffle(&array, &seed);
    return array;
}

uint8_t *fenced(int place, size_t size, size_t gap, bool at_start)
{
    const size_t fence = 1 << 16, room = 2 * sizeof(float) * MOST_VALUES;
    static uint8_t *places[4];

    if (!places[place]) {
        uint8_t *all = mmap(NULL, room + 2 * fence, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (all == MAP_FAILED || mprotect(all + fence, room, PROT_READ | PROT_WRITE))
            abort();
        places[place] = all + fence;
    }
    return places[place] + (at_start ? gap : room - size - gap);
}
