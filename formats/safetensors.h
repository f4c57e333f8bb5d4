/* A safetensors file: a little-endian u64 n, n bytes of JSON, then the tensors without gaps. */
#pragma once

#include "base/file.h"
#include "base/input.h"
#include "formats/dtype.h"
#include "formats/json.h"

#define SAFETENSORS_MAX_HEADER 100000000 /* the format's own limit */

enum { MAX_TENSORS = 2000000 }; /* in a checkpoint */

/* One entry of a header. */
struct stored_tensor {
    const char *name;
    enum dtype dtype;
    struct shape shape;
    uint64_t offset, size; /* bytes, from the start of the file */
    const struct input_file *file;
};

typedef ARRAY(struct stored_tensor) stored_tensor_list;

/* Metadata keys that start so are ours; others are not kept. */
#define OWN_METADATA "requant_"

struct header_summary {
    uint64_t hash, size;
    json_object *metadata; /* NULL if none of it is ours; the caller releases it */
};

/* Checks the header against the file and appends its entries, in file order, to `tensors`.
 * Names and shapes go in `arena`. */
int safetensors_read(const struct input_file *file, struct arena *arena,
                     stored_tensor_list *tensors, struct header_summary *summary,
                     struct error *err);

/* Builds a header for tensors that are added in the order of their data. */
struct header_writer {
    struct text_stream stream;
    uint64_t data_size;
};

/* `metadata`, an object of strings, may be NULL. */
void header_begin(struct header_writer *writer, json_object *metadata);
void header_add(struct header_writer *writer, const char *name, enum dtype dtype,
                struct shape shape);

/* Returns all that comes before the data, in `arena`. */
const void *header_finish(struct header_writer *writer, struct arena *arena, uint64_t *size);

/* The most bytes that an empty header takes, and that an entry adds. */
enum { HEADER_BASE_BOUND = 128 };
uint64_t header_entry_bound(const char *name, struct shape shape);
