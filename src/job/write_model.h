/* The job behind `convert` and `quantize`: open, plan, stream, publish. */
#pragma once

#include "src/job/evidence.h"
#include "src/source/roles.h"

struct write_request {
    const char *source, *destination;
    struct plan_options options;
    struct evidence_request evidence;
    bool is_dry_run, force;
};

struct layer_tally {
    uint64_t layers, parameters;
};

struct write_result {
    enum dtype dtype;
    enum method method;
    enum format format;
    struct target target;
    uint64_t input_bytes, output_bytes; /* of tensors */
    uint64_t disk_bytes;                /* of all output files but the manifest */
    uint64_t pending_bytes;             /* of those, what earlier runs had not written */
    uint64_t tensors, shards, side_files, parameters;
    struct layer_tally by_scheme[SCHEME_COUNT];
    struct layer_tally float_by_role[ROLE_COUNT];
    ARRAY(const char *) demoted; /* from static */
    struct arena arena;
    bool is_upper_bound;                   /* a dry run that stopped short of calibration */
    struct calibration_report calibration; /* no tokens if the job has no calibration of its own */
    unsigned workers;
    uint64_t memory_bytes; /* an upper bound */
    double seconds;
};

/* Free the result even after a failure. */
int write_model(const struct write_request *request, const struct resources *resources,
                struct write_result *result, struct error *err);
void write_result_free(struct write_result *result);
