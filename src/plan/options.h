/* What the user asks of the output. */
#pragma once

#include "formats/dtype.h"
#include "formats/scheme.h"

enum method { METHOD_UNSET, METHOD_RTN, METHOD_SMOOTH, METHOD_COUNT };

/* As on the command line. */
extern const char *const method_names[METHOD_COUNT];

/* A scheme for the modules that a pattern matches. */
struct choice {
    const char *flag; /* for messages */
    const char *pattern;
    enum scheme scheme;
};

struct plan_options {
    enum dtype dtype;   /* DTYPE_NONE: the source's */
    enum scheme scheme; /* SCHEME_FLOAT converts */
    enum method method;
    const struct output_format *format;
    ARRAY(struct choice) choices;
    uint64_t max_shard_size; /* 0: a shard for each of the source's */
};
