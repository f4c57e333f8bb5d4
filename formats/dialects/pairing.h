/* Joins stored tensors into logical ones. A dialect does that itself, from the steps below. */
#pragma once

#include "formats/dialects/dialect.h"

/* Accounts for every stored tensor: as a parameter, as part of one, or as an activation scale
 * that is meaningless once the weights are decoded. Anything else is refused. */
int pair_tensors(tensor_list *tensors, const struct shard_set *shards,
                 const struct dialect *dialect, struct arena *arena, struct error *err);

struct pairing {
    const struct shard_set *shards;
    const struct dialect *dialect;
    struct arena *arena;
    bool *is_part; /* for each stored tensor: whether it is part of another */
    struct error *err;
};

/* Finds a stored tensor, and marks it as a part. NULL if there is none. */
const struct stored_tensor *take_part(struct pairing *pairing, const char *stem,
                                      const char *suffix);

/* `what` follows the tensor's name: "holds 4-bit values". */
#define UNKNOWN_ZERO_POINT "is a zero point in an unknown layout"
int unsupported_tensor(const struct pairing *pairing, const struct stored_tensor *stored,
                       const char *what);

/* Whether scales of this dtype are powers of two. */
static inline bool is_exponent(enum dtype dtype)
{
    return dtype == DTYPE_E8M0 || dtype == DTYPE_U8;
}

/* Whether it may be FP8 or INT8 codes; or -1, if it belongs to an encoding that is not read. */
int holds_byte_codes(const struct pairing *pairing, const struct stored_tensor *stored);

/* What the names of a tensor's parts start with: its own name, less any ".weight". */
struct stem {
    char text[MAX_NAME_BYTES + 1];
};
struct stem stem_of(const struct tensor *tensor);

/* Sets tensor->scale, if there is one under any of the usual names. */
int take_scale(struct pairing *pairing, struct tensor *tensor);

/* Takes the zero point, checks the parts, and sets the code and the storage. Integers with no scale
 * may stay plain. */
int finish_byte_codes(struct pairing *pairing, struct tensor *tensor, bool takes_int8);

/* For FP8, SGLang's INT8, and FP4 in a "weight": all that a dialect with no way of its own holds.
 */
int pair_usually(struct pairing *pairing, struct tensor *tensor);
