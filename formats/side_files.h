/* The files of a model folder that are neither weights nor a description of their storage:
 * tokenizer, chat template, custom code, licence, and whatever else there is. */
#pragma once

#include "base/report.h"
#include "formats/shards.h"

struct side_file {
    const char *name; /* relative to the folder */
    struct input_file file;
};

/* Starts zeroed. */
struct side_files {
    struct arena arena;
    struct side_file *files;
    size_t count;
    bool has_adapter; /* in any folder; it fits the weights only if they keep their basis */
};

/* Opens them, and reports what it leaves out, with shards_report(). Close them even after a
 * failure. */
int side_files_open(struct side_files *side, const char *folder, const struct shard_set *shards,
                    struct reporter *reporter, struct error *err);
void side_files_close(struct side_files *side);

/* Whether a loader would take a file at the top of a folder for weights, an adapter to
 * them, or their description. */
bool is_checkpoint_file(const char *name);
