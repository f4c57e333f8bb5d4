/* The hidden state of every token, between blocks: in memory, or spilled to a nameless file. */
#pragma once

#include "base/input.h"
#include "quant/matrix.h"

struct states {
    size_t tokens, width;
    float *values; /* NULL if spilled */
    struct input_file file;
    uint64_t *checksums; /* of each token's state in the file */
};

/* Of memory, even if the states spill. */
enum { SPILLED_BYTES_PER_TOKEN = sizeof(uint64_t) };

/* Spills if `spill_folder` is not NULL. Close the states even after a failure. */
int states_open(struct states *states, size_t tokens, size_t width, const char *spill_folder,
                struct error *err);
void states_close(struct states *states);

/* Of states that have not spilled. */
static inline struct matrix states_in_memory(const struct states *states)
{
    return matrix_of(states->values, states->tokens, states->width);
}

/* For as many tokens from `first` on as the matrix, which is contiguous, has rows. */
int states_load(const struct states *states, size_t first, struct matrix out, struct error *err);
int states_store(struct states *states, size_t first, struct matrix in, struct error *err);
