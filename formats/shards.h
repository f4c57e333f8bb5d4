/* A checkpoint's open shards, and every tensor that they store. */
#pragma once

#include "base/report.h"
#include "formats/listing.h"
#include "formats/safetensors.h"

#define MAX_ALL_HEADERS (256 * MIB)

struct shard {
    const char *name; /* relative to the folder */
    struct input_file file;
    struct header_summary header;
};

/* Starts zeroed. */
struct shard_set {
    struct arena arena;
    const char *stated; /* for the listing; set before the folder is opened */
    struct shard *shards;
    size_t count;
    stored_tensor_list tensors; /* by shard, then in file order */
    struct table by_name;
    struct name_list misindexed; /* tensors that the index omits, or puts in another shard */
    struct name_list phantoms;   /* that it lists and no shard holds, which loaders pass over */
    const char *dispute;         /* as in the listing */
};

/* Both read every header and list all the files that are missing or damaged. In a folder the
 * index, where there is one, decides which files count. Close the set even after a failure. */
int shards_open_folder(struct shard_set *set, const char *folder, struct error *err);
int shards_open_file(struct shard_set *set, const char *path, struct error *err);
void shards_close(struct shard_set *set);

/* Warns where loaders would read other files than we do, or the index is not true. */
void shards_report(const struct shard_set *set, struct reporter *reporter);

/* The tensor named `stem` followed by `suffix`, or NULL. */
const struct stored_tensor *shards_find(const struct shard_set *set, const char *stem,
                                        const char *suffix);
