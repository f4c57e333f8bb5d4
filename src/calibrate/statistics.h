/* The statistics file: what calibration found at each linear input of a model, as safetensors.
 * docs/formats.md has the layout. */
#pragma once

#include "quant/sensitivity.h"
#include "quant/smoothing.h"
#include "src/model/model.h"

#define STATISTICS_VERSION "2"

/* The last tensor: a checksum for each of the others, in their order, and then the header's. */
#define CHECKSUMS_NAME "checksums"

#define VERSION_KEY OWN_METADATA "statistics"
#define MODEL_KEY OWN_METADATA "model"
#define TEXT_KEY OWN_METADATA "text"
#define SENSITIVITY_KEY OWN_METADATA "sensitivity"
#define PRECISION_KEY OWN_METADATA "precision" /* there only if it is "bf16" */

/* An expert that saw fewer tokens keeps divisors of 1: its down_proj is only rounded. Its inputs
 * are scaled at run time, so it needs no range. */
enum { LEAST_EXPERT_TOKENS = 64 };

/* A linear input under one goal's divisors, or under none. */
struct outcome {
    struct range range;
    float error; /* of the consumers' outputs: RMS, relative */
};

struct input_summary {
    struct outcome plain[GOAL_COUNT], smoothed[GOAL_COUNT];
    float tokens; /* how many reached it */
};

enum { SUMMARY_VALUES = sizeof(struct input_summary) / sizeof(float) };

_Static_assert(SUMMARY_VALUES == 19, "a summary is stored as it lies in memory");

/* A file that has been checked against its model. Divisors stay on disk. */
struct statistics {
    struct checkpoint *file;
    const struct model *model;
    const struct stored_tensor *checksums; /* NULL in version 1 */
    uint64_t hash;                         /* of all its values, whatever the version */
    uint64_t text_hash;
    struct input_summary *summaries; /* for each of the model's inputs */
    const struct tensor **divisors;  /* likewise: [GOAL_COUNT, width] */
    float *peaks;                    /* for each sublayer: the largest magnitude in it */
    struct table sensitivities; /* by the name of a group; files of earlier releases have none */
    bool measures_closely;
};

/* Refuses a file that is damaged, or was made from another model. If an earlier release made it,
 * which did not run MTP layers, the model drops its own. NULL on failure. */
struct statistics *statistics_open(const char *path, struct model *model, uint64_t model_hash,
                                   struct error *err);
void statistics_close(struct statistics *statistics);

/* What entered the cache of a sublayer that has one: [CACHE_HALVES, width]. Files of earlier
 * releases lack it, and are refused here. */
int statistics_read_cache(const struct statistics *statistics, const struct sublayer *sublayer,
                          float *peaks, struct error *err);

/* Seeded by the header's, so that values fit no other file and no other tensor. */
uint64_t statistics_checksum(uint64_t header_checksum, size_t index, const void *values,
                             size_t size);

/* Whether a file is statistics, of any model, or was before it was damaged. */
bool is_statistics_file(const char *path);

/* Of the products that made a file, which may be unfinished. */
enum precision statistics_precision(const char *path);
