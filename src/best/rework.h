/* Reads one layer, gives it its new basis and divisors, rounds it, and adds it to the work file. */
#pragma once

#include "formats/format.h"
#include "quant/encoding.h"
#include "quant/hessian.h"
#include "quant/scheme.h"
#include "src/calibrate/work_file.h"
#include "src/model/bases.h"
#include "src/model/team.h"

/* A place, from its first input until its consumers are done. */
struct site {
    const struct place *place; /* NULL when not in use */
    struct basis basis;
    struct hessian hessian;        /* and then its factor; no values if weights are only rounded */
    float *divisors;               /* or NULL */
    const struct scheme **schemes; /* of each consumer */
};

/* W' = diag(1 / row divisors) * row rotation * W * input's basis * diag(input's divisors) */
struct rework {
    const struct module *module;
    const char *key;  /* in the work file; NULL for the name of its tensor */
    enum dtype dtype; /* I8, or a plain float */
    const struct site *input;
    const struct rotation *rotation; /* or NULL */
    const float *divisors;           /* or NULL */
    struct channel_map map;          /* of the rows that those two apply to; zeroed for all */
};

struct workshop {
    const struct team *team;
    struct work_writer *writer;
    enum precision precision; /* the model's, which scales must be exact in */
    float *values;
    size_t capacity; /* of `values`: a whole layer, unless its rows are not rotated */
    uint8_t *bytes;  /* two for each value */
};

/* Does the bias too. */
int rework_linear(struct workshop *shop, const struct rework *rework, struct error *err);

/* The weight and bias of the norm that makes a site's input. */
int rework_norm(struct workshop *shop, const struct site *site, struct error *err);
