/* The job behind `fit`. */
#pragma once

#include "src/job/resources.h"
#include "src/model/stored_size.h"
#include "src/plan/footprint.h"

struct fit_request {
    const char *source;
    struct target target;
    enum code cache_code;           /* of the options that are quantized */
    uint64_t device_memory;         /* 0: the device's own */
    unsigned count;                 /* of devices; 0 if it is not given */
    struct parallelism parallelism; /* likewise each size */
    unsigned context;               /* 0: a modest one */
};

enum fit_option_id {
    OPTION_F32,
    OPTION_BF16,
    OPTION_F16,
    OPTION_W8A8,
    OPTION_W4A8,
    OPTION_W4A16,
    OPTION_COUNT
};

/* A split with data and expert parallelism that does better than the one asked for. */
struct other_split {
    struct parallelism parallelism; /* zeros if there is none */
    struct device_load load;
    const char *serve_command;
    const char *source_command; /* the same, for a source that needs no conversion */
};

struct fit_option {
    const char *name;
    struct plan_options options;
    const struct server *server; /* that its figures are for */
    uint64_t unsplit_bytes;
    struct device_load load;
    uint64_t max_context;
    uint64_t max_size; /* for --max-size, with which it still fits; 0 if that would gain nothing */
    struct other_split other;
    unsigned least_devices; /* 0 if no number will do */
    uint64_t group_size;    /* of W4A16 */
    bool keeps_codes;       /* the source's 4-bit ones */
    bool has_uneven_rows;   /* 4-bit ones, which the split that is asked for cannot cut */
    bool is_sized;          /* false if requant cannot make it; then there are no figures */
    bool fits;
    const char *output, *serve_command; /* a name for its folder, and how to serve it */
    const char *obstacle, *doubt;       /* why the device cannot run it, or may not; or NULL */
};

/* Starts zeroed. Free its arena even after a failure. */
struct fit_result {
    struct arena arena;
    const char *folder; /* of the model; NULL if only its config was given */
    bool has_weights, has_experts;
    bool is_fp8, device_has_fp8;
    bool is_quantized;         /* to INT8, so that `quantize` would keep its schemes */
    struct stored_size stored; /* of the source; zeros if it is not known */
    uint64_t parameters, device_memory, allowance, context;
    struct parallelism parallelism;
    struct target server; /* that the figures are for */
    struct fit_option options[OPTION_COUNT];
    const struct fit_option *best; /* the most exact that fits and runs; or NULL */
    bool is_best_as_it_is;         /* the source needs no conversion for it */
};

int fit_model(const struct fit_request *request, const struct resources *resources,
              struct fit_result *result, struct error *err);
