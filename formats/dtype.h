/* The element types and shapes of safetensors. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/text.h"

enum dtype {
    DTYPE_NONE,
    DTYPE_BF16,
    DTYPE_F16,
    DTYPE_F32,
    DTYPE_F64,
    DTYPE_C64,
    DTYPE_E4M3,
    DTYPE_E5M2,
    DTYPE_E8M0,
    DTYPE_E4M3FNUZ,
    DTYPE_E5M2FNUZ,
    DTYPE_F6_E2M3,
    DTYPE_F6_E3M2,
    DTYPE_F4,
    DTYPE_BOOL,
    DTYPE_I8,
    DTYPE_U8,
    DTYPE_I16,
    DTYPE_U16,
    DTYPE_I32,
    DTYPE_U32,
    DTYPE_I64,
    DTYPE_U64,
    DTYPE_COUNT,
};

/* As spelled in a header; DTYPE_NONE if unknown or NULL. */
enum dtype dtype_named(const char *name);
const char *dtype_name(enum dtype dtype);
unsigned dtype_bits(enum dtype dtype);

static inline unsigned dtype_bytes(enum dtype dtype)
{
    return dtype_bits(dtype) / 8;
}

static inline bool is_half(enum dtype dtype)
{
    return dtype == DTYPE_BF16 || dtype == DTYPE_F16;
}

/* BF16, FP16 or F32: the types that a model runs in. */
static inline bool is_plain_float(enum dtype dtype)
{
    return is_half(dtype) || dtype == DTYPE_F32;
}

enum { MAX_RANK = 8 };

struct shape {
    int rank;
    const uint64_t *dims;
};

struct shape shape_make(struct arena *arena, int rank, const uint64_t *dims);

/* SHAPE(arena, rows, 1) */
#define SHAPE(arena, ...)                                                     \
    shape_make(arena, sizeof((uint64_t[]){ __VA_ARGS__ }) / sizeof(uint64_t), \
               (uint64_t[]){ __VA_ARGS__ })

uint64_t shape_elements(struct shape shape);
bool shape_equal(struct shape a, struct shape b);

/* "[576, 7168]" */
struct short_text shape_text(struct shape shape);
