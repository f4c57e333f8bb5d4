/* Writes a statistics file as its results come, and takes up one that a run left unfinished. */
#pragma once

#include "src/calibrate/statistics.h"

/* Beside an unfinished file, and after its name: see resume_point.h. */
#define RESUME_SUFFIX ".resume"

/* Where the statistics came from. */
struct provenance {
    uint64_t model_hash, text_hash;
    size_t samples, tokens;
    bool measures_closely;    /* the sensitivities, as --max-size needs them */
    enum precision precision; /* of the products */
};

/* Every tensor's offset is known from the start, so results are written as they come. */
struct statistics_writer {
    struct arena arena;
    const char *path, *partial_path;
    int fd;
    uint64_t data_offset, checksums_offset, header_checksum;
    size_t count;         /* of the tensors that have values */
    struct table entries; /* by input or sublayer name */
    struct entry *of_groups;
    size_t group_count;
    bool is_kept; /* for a later run, if this one stops */
};

/* The size of the file, without its header. */
uint64_t statistics_bytes(const struct model *model);

/* Locks the unfinished file. Close the writer even after a failure; that removes the file unless it
 * is kept. */
int statistics_create(struct statistics_writer *writer, const char *path, const struct model *model,
                      const struct provenance *provenance, struct error *err);
int statistics_write_input(const struct statistics_writer *writer, const struct linear_input *input,
                           const struct input_summary *summary, struct matrix divisors,
                           struct error *err);

/* One for each of the model's groups. The second says whether an earlier run left them whole. */
int statistics_write_sensitivities(const struct statistics_writer *writer,
                                   const struct sensitivity *sensitivities, struct error *err);
bool statistics_reread_sensitivities(const struct statistics_writer *writer,
                                     struct sensitivity *sensitivities);

/* `of_cache` is NULL unless the sublayer has a cache that can be quantized. */
int statistics_write_peaks(const struct statistics_writer *writer, const struct sublayer *sublayer,
                           float peak, const float *of_cache, struct error *err);

/* Whether the results of the first sublayers are there and undamaged. At least one sublayer of the
 * model must follow them. */
bool statistics_has_sublayers(const struct statistics_writer *writer, const struct model *model,
                              size_t sublayers);

int statistics_sync(const struct statistics_writer *writer, struct error *err);
int statistics_commit(struct statistics_writer *writer, struct error *err);
void statistics_writer_close(struct statistics_writer *writer);
