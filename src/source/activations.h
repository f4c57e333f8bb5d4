/* How a server would round the input of a quantized layer, by the checkpoint's own description. */
#pragma once

#include "quant/rounding.h"
#include "src/source/layers.h"
#include "src/source/reader.h"

enum input_type { INPUT_FLOAT, INPUT_INT8, INPUT_E4M3 };

struct input_rounding {
    enum input_type type;
    bool is_static, is_symmetric;
    size_t group;       /* dynamic: the channels that share a scale */
    struct affine grid; /* static */
};

/* FP8 releases are their models' originals, so FP8 counts only where a quantizer's format
 * describes it. */
int activations_describe(struct input_rounding *rounding, const struct layer *layer,
                         const struct checkpoint *checkpoint, struct error *err);

/* Rounds one token's input in place. */
void activations_round(const struct input_rounding *rounding, float *x, size_t n);

bool same_rounding(const struct input_rounding *a, const struct input_rounding *b);
