/* The run folder inside an output folder: the run's identity, its receipts and its unfinished
 * files. docs/formats.md lists them. */
#pragma once

#include "formats/json.h"

#define RUN_FOLDER ".requant"
#define SHARES_NAME "shares.json"

/* Ends the name of any file in the run folder that is still being written. */
#define PARTIAL_SUFFIX ".partial"

/* `shard` counts from 0. */
const char *receipt_path(const char *folder, size_t shard, struct arena *arena);

/* The text of SHARES_NAME: for each shard, which of `parts` parts writes it. */
const char *shares_text(const unsigned *owners, size_t shards, unsigned parts, struct arena *arena);

/* For an output folder with no config.json: refuses it, saying what is missing, if a run has begun
 * there and has not finished. */
int check_run_finished(const char *folder, struct error *err);
