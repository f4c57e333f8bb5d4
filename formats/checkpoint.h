/* A model folder or a lone safetensors file, with all its headers read and checked. */
#pragma once

#include "formats/config.h"
#include "formats/dialects/dialect.h"

struct checkpoint {
    struct arena arena;
    const char *path;
    const char *folder;  /* NULL for a lone file */
    json_object *config; /* NULL if there is none */
    struct dialect dialect;
    struct shard_set shards;
    tensor_list tensors; /* by shard, then in file order */
    struct table by_name;
};

/* NULL on failure. */
struct checkpoint *checkpoint_open(const char *path, struct error *err);
void checkpoint_close(struct checkpoint *checkpoint);

/* The steps of opening, for a caller that goes on after a problem. Between the last two come
 * dialect_read() and shards_open_folder(). */
struct checkpoint *checkpoint_locate(const char *path, struct error *err);
int checkpoint_read_config(struct checkpoint *checkpoint, struct error *err);
int checkpoint_assemble(struct checkpoint *checkpoint, struct error *err);

/* The dtype that the model runs in: the config's word, or else F32 only if nothing is narrower. */
enum dtype checkpoint_dtype(const struct checkpoint *checkpoint);

/* Its 16-bit dtype, or BF16 if it has none. */
enum dtype checkpoint_half_dtype(const struct checkpoint *checkpoint);

/* One of its shards if it is on the hub; else NULL. */
static inline const struct input_file *checkpoint_remote_shard(const struct checkpoint *checkpoint)
{
    const struct shard_set *set = &checkpoint->shards;

    return set->count && set->shards[0].file.remote ? &set->shards[0].file : NULL;
}

uint64_t checkpoint_parameters(const struct checkpoint *checkpoint);

/* Of all stored tensors. */
uint64_t checkpoint_bytes(const struct checkpoint *checkpoint);

/* One that fits in memory is left in the page cache, for the user's next command. A larger one
 * would only push out what others need: the second function drops its pages. */
bool checkpoint_exceeds_memory(const struct checkpoint *checkpoint);
void checkpoint_spare_cache(const struct checkpoint *checkpoint);

/* Fails if a shard has changed since it was opened. */
int checkpoint_check_unchanged(const struct checkpoint *checkpoint, struct error *err);
