/* How large a release is that is known only by its config. */
#pragma once

#include "formats/checkpoint.h"

struct stored_size {
    uint64_t tensors, bytes;
};

/* Counts a sketch's tensors in the encoding that `dialect` has read from the config. Gives zeros if
 * the config does not settle it. */
struct stored_size stored_size_of(const struct checkpoint *sketch, const struct dialect *dialect);
