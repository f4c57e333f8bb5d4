/* What the user asks of the output. */
#pragma once

#include "src/target/target.h"

enum method { METHOD_UNSET, METHOD_RTN, METHOD_SMOOTH, METHOD_BEST, METHOD_COUNT };

/* As on the command line. */
extern const char *const method_names[METHOD_COUNT];

extern const char *const cache_code_names[CODE_COUNT];

/* A scheme for the modules that a pattern matches. */
struct choice {
    const char *flag; /* for messages */
    const char *pattern;
    const struct scheme *scheme;
};

/* A better scheme for a fused group. */
struct raise {
    const char *group;
    const struct scheme *scheme;
};

typedef ARRAY(struct raise) raise_list;

struct plan_options {
    enum dtype dtype;            /* DTYPE_NONE: the source's */
    const struct scheme *scheme; /* NULL converts */
    bool is_for_experts;         /* only routed experts get it, and other projections: */
    const struct scheme *beside_experts;
    unsigned group_size; /* of W4A16; 0 for what suits the target and the model */
    enum code cache_code;
    enum method method;
    bool has_scheme;     /* whether the user gave it */
    bool ignores_recipe; /* the vendor's: the run was begun without it */
    enum format format;  /* FORMAT_NONE converts */
    struct target target;
    ARRAY(struct choice) choices;
    uint64_t max_size;       /* of all shards; 0 for no limit */
    raise_list raises;       /* not the user's: see size_limit.h */
    uint64_t max_shard_size; /* 0: a shard for each of the source's */
    bool compresses;
    enum dtype precision; /* of calibration's products; DTYPE_NONE for the fastest, or for none */
    bool ignores_mtp;     /* in calibration, as the release that began the run did */
    bool calibrates_mtp;  /* the source has an MTP layer, and the statistics cover it */
};
