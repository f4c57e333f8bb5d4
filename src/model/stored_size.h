/* How large a release is that is known only by its config. */
#pragma once

#include "formats/checkpoint.h"

struct stored_size {
    uint64_t tensors, bytes;
};

/* Counts a sketch's tensors in the encoding that `dialect` has read from the config. Gives zeros if
 * the config does not settle it. Matrices of symmetric INT4 are marked so, since a plan may keep
 * their codes. */
struct stored_size apply_stored_encoding(struct checkpoint *sketch, const struct dialect *dialect);
