/* How a quantized folder is laid out. */
#pragma once

#include <stdbool.h>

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
