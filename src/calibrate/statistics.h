/* The statistics file: what calibration found at each place of a model, as safetensors.
 * docs/formats.md has the layout. */
#pragma once

#include "base/report.h"
#include "quant/smoothing.h"
#include "src/model/model.h"

#define STATISTICS_VERSION "1"

/* Beside an unfinished file, and after its name: see bookmark.h. */
#define BOOKMARK_SUFFIX ".resume"

/* An expert that saw fewer tokens keeps divisors of 1: its down_proj is only rounded. Its inputs
 * are scaled at run time, so it needs no range. */
enum { LEAST_EXPERT_TOKENS = 64 };

/* A place's input under one goal's divisors, or under none. */
struct outcome {
    struct range range;
    float error; /* of the consumers' outputs: RMS, relative */
};

struct place_summary {
    struct outcome outcomes[2][GOAL_COUNT]; /* plain, then smoothed */
    float tokens;                           /* how many reached it */
};

/* Where the statistics came from. */
struct provenance {
    uint64_t model_hash, text_hash;
    size_t samples, tokens;
};

/* Every tensor's offset is known from the start, so results are written as they come. */
struct statistics_writer {
    struct arena arena;
    const char *path, *partial_path;
    int fd;
    uint64_t data_offset;
    struct table offsets; /* from there, by place or block name */
    bool is_kept;         /* for a later run, if this one stops */
};

/* The size of the file, without its header. */
uint64_t statistics_bytes(const struct model *model);

/* Locks the unfinished file. Close the writer even after a failure; that removes the file unless it
 * is kept. */
int statistics_create(struct statistics_writer *writer, const char *path, const struct model *model,
                      const struct provenance *provenance, struct error *err);
int statistics_write_place(const struct statistics_writer *writer, const struct place *place,
                           const struct place_summary *summary, struct matrix divisors,
                           struct error *err);
int statistics_write_peak(const struct statistics_writer *writer, const struct block *block,
                          float peak, struct error *err);
int statistics_sync(const struct statistics_writer *writer, struct error *err);
int statistics_commit(struct statistics_writer *writer, struct error *err);
void statistics_writer_close(struct statistics_writer *writer);

/* A file that has been checked against its model. Divisors stay on disk. */
struct statistics {
    struct checkpoint *file;
    const struct model *model;
    uint64_t hash; /* of all its data */
    uint64_t text_hash;
    struct place_summary *summaries; /* for each of the model's places */
    const struct tensor **divisors;  /* likewise: [GOAL_COUNT, width] */
    float *peaks;                    /* for each block: the largest magnitude in it */
};

/* Refuses a file that was made from another model. NULL on failure. */
struct statistics *statistics_open(const char *path, const struct model *model, uint64_t model_hash,
                                   struct error *err);
void statistics_close(struct statistics *statistics);

/* Whether a file is statistics, of any model. */
bool is_statistics_file(const char *path);

/* Says how many tokens the routed experts saw, if there are any. */
void statistics_report_experts(const struct statistics *statistics, struct reporter *reporter);
