#include "quant/scheme.h"

/* A row of weights is an output channel, and a row of inputs is a token. */
#define EACH_ROW .block = { 1, 0 }

const struct scheme schemes[] = {
    { "w8a8", { CODE_INT8, EACH_ROW }, .inputs = { CODE_INT8, EACH_ROW } },
    { "w8a8-static", { CODE_INT8, EACH_ROW }, { CODE_INT8, .has_zero = true }, .is_static = true },
    { "w8a16", { CODE_INT8, EACH_ROW }, .inputs = { CODE_FLOAT } },
    { "fp8", { CODE_E4M3, EACH_ROW }, .inputs = { CODE_E4M3, EACH_ROW } },
    { .name = NULL },
};
_Static_assert(sizeof schemes / sizeof schemes[0] <= MAX_SCHEMES, "tallies have room for all");

const struct scheme *scheme_with(enum code weights, enum code inputs, bool is_static)
{
    for (const struct scheme *scheme = schemes; scheme->name; scheme++)
        if (scheme->weights.code == weights && scheme->inputs.code == inputs &&
            scheme->is_static == is_static)
            return scheme;
    return NULL;
}
