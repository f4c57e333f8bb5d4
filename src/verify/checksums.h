/* Checks a folder's bytes against its manifest. */
#pragma once

#include "formats/manifest.h"
#include "formats/shards.h"
#include "src/model/team.h"
#include "src/target/findings.h"

/* A worker's scratch must hold a window. */
#define CHECKSUM_SCRATCH (WINDOW_BYTES / sizeof(float))

/* `shards`, which may be NULL, name the tensors at a damaged place. Returns the bytes read. */
uint64_t check_checksums(const char *folder, const struct shard_set *shards,
                         const struct team *team, struct reporter *reporter,
                         struct findings *findings);
