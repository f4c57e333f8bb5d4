/* How a server would round the input of a quantized linear, by the checkpoint's own description. */
#pragma once

#include "src/model/linears.h"
#include "src/source/reader.h"

struct input_rounding {
    struct encoding encoding; /* CODE_FLOAT if it is not rounded */
    bool is_static;
    struct affine grid; /* if it is static */
};

/* FP8 releases are their models' originals, so only what a quantizer's format describes counts. */
int input_rounding_read(struct input_rounding *rounding, const struct linear *linear,
                        const struct checkpoint *checkpoint, struct error *err);

/* Rounds one token's input in place. */
void round_input(const struct input_rounding *rounding, float *x, size_t n);

bool same_rounding(const struct input_rounding *a, const struct input_rounding *b);
