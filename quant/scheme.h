/* A scheme says how a linear is computed: how its weights and its inputs are encoded. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "quant/encoding.h"

struct scheme {
    const char *name; /* as on the command line */
    struct encoding weights, inputs;
    bool is_static; /* the inputs' scale is calibrated, and not found as the model runs */
};

/* Ends in a row with no name. W4A16 has a row for each group size, the largest first. A linear that
 * stays float has no scheme: NULL, which all of the functions below take. */
extern const struct scheme schemes[];
enum { MAX_SCHEMES = 16 };

/* The least and the most weights in a group of any row. Buffers are sized by these. */
enum { LEAST_GROUP = 32, MOST_GROUP = 128 };

/* The default, and what a static linear falls back on. */
#define DEFAULT_SCHEME (&schemes[0])

/* Each gives the first such row, or NULL. */
const struct scheme *scheme_with(enum code weights, enum code inputs, bool is_static);
const struct scheme *scheme_named(const char *name);
const struct scheme *scheme_in_groups(uint64_t size);

static inline const char *scheme_name(const struct scheme *scheme)
{
    return scheme ? scheme->name : "float";
}

/* Below MAX_SCHEMES; 0 for float. */
static inline size_t scheme_number(const struct scheme *scheme)
{
    return scheme ? 1 + (size_t)(scheme - schemes) : 0;
}

static inline bool has_codes(const struct scheme *scheme, enum code weights)
{
    return scheme && scheme->weights.code == weights;
}

static inline bool is_static(const struct scheme *scheme)
{
    return scheme && scheme->is_static;
}

static inline bool is_weight_only(const struct scheme *scheme)
{
    return scheme && scheme->inputs.code == CODE_FLOAT;
}

static inline bool has_groups(const struct scheme *scheme)
{
    return scheme && scheme->weights.block.cols;
}

static inline bool is_w4a8(const struct scheme *scheme)
{
    return has_codes(scheme, CODE_INT4) && !is_weight_only(scheme);
}

static inline bool is_sparse(const struct scheme *scheme)
{
    return scheme && scheme->weights.is_sparse;
}
