/* Checks of a folder's files as files: names, sizes, permissions. */
#pragma once

#include "formats/shards.h"
#include "src/target/target.h"

/* MindIE's limits, for a folder that need not exist yet. */
void check_mindie_path(const char *folder, const struct target *target, struct findings *findings);
void check_mindie_entries(size_t count, struct findings *findings);
void check_mindie_size(const char *name, uint64_t size, struct findings *findings);

/* `shards` may be NULL if they could not be read. */
void check_files(const char *folder, const struct shard_set *shards, const struct target *target,
                 struct findings *findings);
