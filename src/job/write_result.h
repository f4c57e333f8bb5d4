/* What `convert` or `quantize` wrote, or would write. */
#pragma once

#include "src/job/calibration_step.h"
#include "src/stream/shares.h"

struct linear_tally {
    uint64_t linears, parameters;
    const struct scheme *scheme;
};

struct write_result {
    enum dtype dtype;
    enum method method;
    enum format format;
    enum code cache_code;
    uint64_t group_size;
    struct target target;
    uint64_t input_bytes, output_bytes; /* of tensors */
    uint64_t shard_bytes;               /* with their headers */
    uint64_t disk_bytes;                /* of all output files but the manifest */
    uint64_t pending_bytes;             /* of those, what was left for this run to write */
    uint64_t compressed_bytes, uncompressed_bytes; /* of the compressed shards that are there */
    uint64_t missing_shards; /* when a part ends: those that others have yet to write */
    uint64_t tensors, shards, side_files, parameters;
    struct linear_tally by_scheme[MAX_SCHEMES]; /* by scheme_number() */
    struct linear_tally float_by_role[ROLE_COUNT];
    struct linear_tally float_by_recipe; /* projections, which are not counted above */
    struct linear_tally other_tensors;   /* that are no matrix: norms, biases and the like */
    ARRAY(const char *) demoted;         /* from static */
    raise_list raised;                   /* none before the groups are measured */
    const char *serving[2];              /* commands for servers that load it; or NULL */
    const char *compression;             /* the command that makes W8A8SC of it; or NULL */
    struct arena arena;
    struct calibration_report calibration; /* no tokens if the job has no calibration of its own */
    bool was_finished;
    bool has_static;
    bool limits_context;
    bool is_upper_bound; /* a dry run that stopped short of calibration */
    unsigned workers;
    uint64_t memory_bytes; /* an upper bound */
    double seconds;
    bool has_kl; /* by --max-kl */
    double kl;
};

/* Sets what follows from the plan, and keeps the budget. */
void write_result_describe(struct write_result *result, const struct plan *plan, size_t side_files);
void write_result_free(struct write_result *result);
