#include "quant/scheme.h"

#include <string.h>

/* A row of weights is an output channel, and a row of inputs is a token. */
#define EACH_ROW .block = { 1, 0 }

const struct scheme schemes[] = {
    { "w8a8", { CODE_INT8, EACH_ROW }, .inputs = { CODE_INT8, EACH_ROW } },
    { "w8a8-static", { CODE_INT8, EACH_ROW }, { CODE_INT8, .has_zero = true }, .is_static = true },
    { "w8a16", { CODE_INT8, EACH_ROW }, .inputs = { CODE_FLOAT } },
    { "fp8", { CODE_E4M3, EACH_ROW }, .inputs = { CODE_E4M3, EACH_ROW } },
    { "w4a8", { CODE_INT4, EACH_ROW }, .inputs = { CODE_INT8, EACH_ROW } },
    { "w4a16", { CODE_INT4, .block = { 1, MOST_GROUP } }, .inputs = { CODE_FLOAT } },
    { "w4a16", { CODE_INT4, .block = { 1, 64 } }, .inputs = { CODE_FLOAT } },
    { "w4a16", { CODE_INT4, .block = { 1, LEAST_GROUP } }, .inputs = { CODE_FLOAT } },
    { "w8a8s",
      { CODE_INT8, EACH_ROW, .is_sparse = true },
      { CODE_INT8, .has_zero = true },
      .is_static = true },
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

const struct scheme *scheme_named(const char *name)
{
    for (const struct scheme *scheme = schemes; scheme->name; scheme++)
        if (strcmp(scheme->name, name) == 0)
            return scheme;
    return NULL;
}

const struct scheme *scheme_in_groups(uint64_t size)
{
    for (const struct scheme *scheme = schemes; scheme->name; scheme++)
        if (has_groups(scheme) && scheme->weights.block.cols == size)
            return scheme;
    return NULL;
}
