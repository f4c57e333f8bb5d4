/* The job behind `fit`. */
#pragma once

#include "src/job/resources.h"
#include "src/plan/options.h"

/* What a server is taken to need beside weights and cache: vLLM leaves a tenth of the memory
 * unused by default, and the rest is for activations and communication. */
enum { RESERVED_PERCENT = 10, RUNTIME_GIB = 1 };

struct fit_request {
    const char *source;
    struct target target;
    uint64_t device_memory; /* 0: the device's own */
    unsigned count;         /* of devices; 0 for one */
    unsigned context;       /* 0: a modest one */
};

enum fit_option_id { OPTION_F32, OPTION_BF16, OPTION_F16, OPTION_W8A8, OPTION_COUNT };

struct fit_option {
    const char *name;
    struct plan_options options;
    uint64_t unsplit_bytes, weight_bytes; /* in all, and on each device */
    uint64_t token_bytes;                 /* of cache, on each device */
    uint64_t cache_tokens;                /* that there is room for, over all requests */
    uint64_t max_context;
    unsigned least_devices; /* 0 if no number will do */
    bool fits;
    const char *obstacle, *doubt; /* why the device cannot run it, or may not; or NULL */
};

/* Starts zeroed. Free its arena even after a failure. */
struct fit_result {
    struct arena arena;
    const char *folder; /* of the model; NULL if only its config was given */
    bool has_weights, has_experts;
    bool is_fp8, device_has_fp8;
    uint64_t parameters, device_memory, allowance, context;
    unsigned count;
    struct fit_option options[OPTION_COUNT];
    const struct fit_option *best; /* the most exact that fits and runs; or NULL */
    bool is_best_as_it_is;         /* the source needs no conversion for it */
};

int fit_model(const struct fit_request *request, const struct resources *resources,
              struct fit_result *result, struct error *err);
