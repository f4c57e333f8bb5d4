/* The manifest of an output folder: a checksum for each window of each file. A shard's receipt
 * is its entry, stored alone. docs/formats.md has the layout. */
#pragma once

#include "formats/json.h"

#define MANIFEST_NAME "requant-manifest.json"
#define MANIFEST_VERSION 1

/* The unit of writing and of checking. */
#define WINDOW_BYTES (4 * MIB)

struct file_record {
    const char *name;
    uint64_t size;
    uint64_t *checksums; /* XXH3-64 of each window; the last may be short */
};

/* An empty file has one empty window. */
static inline uint64_t window_count(uint64_t size)
{
    return MAX(divide_up(size, WINDOW_BYTES), 1);
}

void manifest_write_record(FILE *out, const struct file_record *record);

/* False if `entry` is malformed. */
bool manifest_parse_record(json_object *entry, struct arena *arena, struct file_record *record);

typedef ARRAY(struct file_record) file_record_list;

int manifest_read(const char *path, struct arena *arena, file_record_list *records,
                  struct error *err);

/* `options` says how the folder was made. The text lives in `arena`. */
const char *manifest_text(const struct file_record *records, size_t count, json_object *options,
                          struct arena *arena);
