/* Which files make up a checkpoint: by its index, or else by their names. */
#pragma once

#include "base/table.h"
#include "base/text.h"

#define INDEX_SUFFIX ".safetensors.index.json"
#define LONE_SHARD_NAME "model.safetensors"
#define ADAPTER_CONFIG_NAME "adapter_config.json"

enum { MAX_SHARDS = 10000 };

struct index_entry {
    const char *tensor, *shard;
};

/* What a folder says that it holds. Zero it and set `folder` and `stated`. */
struct listing {
    struct arena arena;
    const char *folder, *index_path;
    const char *stated; /* the file or index that the config tells transformers to load, or NULL */
    ARRAY(const char *) names;
    struct table seen;
    ARRAY(struct index_entry) entries;
    const char *dispute; /* if loaders differ on which files count: how, and which we took */
};

/* Free the listing even after a failure. */
int listing_read(struct listing *listing, struct error *err);
void listing_free(struct listing *listing);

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
