/* The tensors that --method best finishes during calibration, until they are copied to the shards.
 *
 * The file is a sequence of records: a header, a tensor's name, its values, and for codes their
 * F32 scales. An empty record and a checksum end the file. Unlike safetensors it can grow,
 * for a linear's dtype is known only once its input is measured. It opens as a checkpoint. */
#pragma once

#include <stdatomic.h>

#include "formats/checkpoint.h"

/* How far a file has got. The checksum is a sum, so that threads may add to it in any order. */
struct work_mark {
    uint64_t size, checksum;
};

/* Appends records, from any thread. */
struct work_writer {
    const char *path;
    int fd;
    atomic_uint_fast64_t size, checksum;
};

/* The dtype of a record of INT4, which pack_int4_columns() has packed. */
#define WORK_INT4 DTYPE_U8

struct work_record {
    enum dtype dtype; /* I8, WORK_INT4 or a plain float */
    uint64_t rows, cols;
    uint64_t group;  /* the columns that share a scale; 0 for all */
    uint64_t offset; /* of the values; set by work_writer_add() */
};

/* Goes on from the mark. Close the writer even after a failure. */
int work_writer_open(struct work_writer *writer, const char *path, struct work_mark mark,
                     struct error *err);
void work_writer_close(struct work_writer *writer);

int work_writer_add(struct work_writer *writer, const char *name, struct work_record *record,
                    struct error *err);

/* `scales` is NULL unless the record has codes. */
int work_writer_put(struct work_writer *writer, const struct work_record *record,
                    uint64_t first_row, size_t rows, const void *values, const float *scales,
                    struct error *err);
int work_writer_sync(const struct work_writer *writer, struct error *err);
int work_writer_finish(struct work_writer *writer, struct error *err);

/* 0 if there is none. */
uint64_t work_file_size(const char *path);

/* Reads all of it, to check it. NULL on failure. */
struct checkpoint *work_file_open(const char *path, struct error *err);
