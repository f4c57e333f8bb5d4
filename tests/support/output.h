/* Reads output folders back, as strictly as any loader would. */
#pragma once

#include "tests/support/model.h"

#define MANIFEST_NAME "requant-manifest.json"
#define WINDOW_BYTES (4 * MIB)

/* Also checks the headers, the index, and the manifest against every file. */
struct model *read_output(const char *folder);
struct model *read_output_named(const char *folder, const char *stem, bool numbers_lone_shard);

/* Fails if there is none. */
struct tensor *get_tensor(const struct model *model, const char *name);

/* Each file's name and hash, as text, to compare folders by. The run's own files are left out. */
const char *fingerprint(const char *folder);
void expect_fingerprint(const char *folder, const char *wanted);

/* No loader would take the folder for a model. */
void expect_unfinished(const char *folder);
