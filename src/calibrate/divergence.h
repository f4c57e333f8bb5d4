/* How far the outputs of many copies of some tokens are from those of the first copy. */
#pragma once

#include "src/model/forward.h"

/* The memory that it takes for so many tokens in all, its result included. */
uint64_t divergence_bytes(const struct model *model, size_t tokens);

/* `states` has run all sublayers. `out` gets a row for each copy and a column for each token: the
 * KL of the next token or, for a model that predicts none, the relative squared error of what a
 * head would read. */
int divergence_measure(struct forward *forward, const struct model *model,
                       const struct states *states, struct matrix out, struct error *err);
