#include "formats/dtype.h"

#include <inttypes.h>
#include <string.h>

static const struct {
    const char *name;
    unsigned bits;
} dtypes[DTYPE_COUNT] = {
    [DTYPE_NONE] = { "none", 0 },
    [DTYPE_BF16] = { "BF16", 16 },
    [DTYPE_F16] = { "F16", 16 },
    [DTYPE_F32] = { "F32", 32 },
    [DTYPE_F64] = { "F64", 64 },
    [DTYPE_C64] = { "C64", 64 },
    [DTYPE_E4M3] = { "F8_E4M3", 8 },
    [DTYPE_E5M2] = { "F8_E5M2", 8 },
    [DTYPE_E8M0] = { "F8_E8M0", 8 },
    [DTYPE_E4M3FNUZ] = { "F8_E4M3FNUZ", 8 },
    [DTYPE_E5M2FNUZ] = { "F8_E5M2FNUZ", 8 },
    [DTYPE_F6_E2M3] = { "F6_E2M3", 6 },
    [DTYPE_F6_E3M2] = { "F6_E3M2", 6 },
    [DTYPE_F4] = { "F4", 4 },
    [DTYPE_BOOL] = { "BOOL", 8 },
    [DTYPE_I8] = { "I8", 8 },
    [DTYPE_U8] = { "U8", 8 },
    [DTYPE_I16] = { "I16", 16 },
    [DTYPE_U16] = { "U16", 16 },
    [DTYPE_I32] = { "I32", 32 },
    [DTYPE_U32] = { "U32", 32 },
    [DTYPE_I64] = { "I64", 64 },
    [DTYPE_U64] = { "U64", 64 },
};

enum dtype dtype_named(const char *name)
{
    for (enum dtype dtype = DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++)
        if (text_is(name, dtypes[dtype].name))
            return dtype;
    return DTYPE_NONE;
}

const char *dtype_name(enum dtype dtype)
{
    return dtypes[dtype].name;
}

unsigned dtype_bits(enum dtype dtype)
{
    return dtypes[dtype].bits;
}

struct shape shape_make(struct arena *arena, int rank, const uint64_t *dims)
{
    uint64_t *copy = arena_allocate(arena, rank, sizeof *copy);
    return (struct shape){ rank, memcpy(copy, dims, rank * sizeof *copy) };
}

uint64_t shape_elements(struct shape shape)
{
    uint64_t count = 1;

    for (int i = 0; i < shape.rank; i++)
        count *= shape.dims[i];
    return count;
}

bool shape_equal(struct shape a, struct shape b)
{
    return a.rank == b.rank && memcmp(a.dims, b.dims, a.rank * sizeof *a.dims) == 0;
}

struct short_text shape_text(struct shape shape)
{
    struct short_text out = { "[" };
    size_t at = 1;

    for (int i = 0; i < shape.rank && at + 24 < sizeof out.text; i++)
        at += snprintf(out.text + at, sizeof out.text - at, "%s%" PRIu64, i ? ", " : "",
                       shape.dims[i]);
    snprintf(out.text + at, sizeof out.text - at, "]");
    return out;
}
