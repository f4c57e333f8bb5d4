/* A checkpoint's shards, found by its index or else by their names, and every tensor in them. */
#pragma once

#include "base/report.h"
#include "base/table.h"
#include "formats/safetensors.h"

#define INDEX_SUFFIX ".safetensors.index.json"
#define LONE_SHARD_NAME "model.safetensors"
#define ADAPTER_CONFIG_NAME "adapter_config.json"

enum { MAX_SHARDS = 10000 };

struct shard {
    const char *name; /* relative to the folder */
    struct input_file file;
    struct header_summary header;
};

/* Starts zeroed. */
struct shard_set {
    struct arena arena;
    const char
        *stated; /* what the config tells transformers to load, or NULL; set before opening */
    struct shard *shards;
    size_t count;
    stored_tensor_list tensors; /* by shard, then in file order */
    struct table by_name;
    struct name_list misindexed; /* tensors that the index omits, or puts in another shard */
    struct name_list phantoms;   /* that it lists and no shard holds, which loaders pass over */
    const char *dispute; /* if loaders differ on which files count: how, and which we took */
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

/* By its suffix: compressed or not. */
bool is_shard_name(const char *name);

/* Whether it is the config or the weights of a LoRA or other PEFT adapter, which is no shard. */
bool is_adapter_file(const char *name);

/* Writes an index: begin, an entry for each tensor, finish. */
struct index_writer {
    struct text_stream stream;
    size_t count;
};

void index_begin(struct index_writer *writer, uint64_t tensor_bytes);
void index_add(struct index_writer *writer, const char *tensor, const char *shard);
const char *index_finish(struct index_writer *writer, struct arena *arena);
