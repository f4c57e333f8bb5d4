/* How a linear layer is computed. Quantized weights have one scale per output row. */
#pragma once

#include <stdbool.h>

enum scheme {
    SCHEME_FLOAT,
    SCHEME_W8A8,        /* INT8 weights; INT8 inputs, scaled per token at run time */
    SCHEME_W8A8_STATIC, /* the same, with inputs on one calibrated grid */
    SCHEME_W8A16,       /* INT8 weights; float inputs */
    SCHEME_FP8,         /* E4M3 weights; E4M3 inputs, scaled per token at run time */
    SCHEME_COUNT,
};

/* As on the command line. */
extern const char *const scheme_names[SCHEME_COUNT];

/* How a quantized folder is laid out. */
enum format {
    FORMAT_NONE,
    FORMAT_COMPRESSED_TENSORS,
    FORMAT_ASCEND,
    FORMAT_ASCEND_LEGACY,
    FORMAT_COUNT
};

static inline bool is_ascend_format(enum format format)
{
    return format == FORMAT_ASCEND || format == FORMAT_ASCEND_LEGACY;
}
