/* The checks of a model's folder. Each goes on after a problem, so that all of them are found. */
#pragma once

#include "formats/manifest.h"
#include "src/model/team.h"
#include "src/plan/plan.h"

/* What loaders demand of names, dtypes, shapes and descriptions. Returns what the folder holds, as
 * the features of target.h. */
unsigned check_rules(const struct folder_view *view);

/* The same for a folder that is only planned. With no `folder`, its path is not checked. */
int review_plan(const struct plan *plan, const char *folder, struct findings *findings,
                unsigned *features, struct error *err);

/* Opens a checkpoint from checkpoint_locate() step by step, and checks its headers and side files.
 * Makes `target` the one that would serve it. Returns the shards, or NULL if they cannot be opened.
 */
const struct shard_set *check_folder(struct checkpoint *checkpoint, struct target *target,
                                     struct findings *findings);

/* For the two checks below, a worker's scratch must hold this many values, and so a window. */
enum { VERIFY_SCRATCH = 1 << 20 };
_Static_assert(VERIFY_SCRATCH * sizeof(float) >= WINDOW_BYTES, "a window is read whole");

/* Scales, input grids and integer biases. If the tensors could not be paired with their scales, it
 * goes by the scales' names. */
void check_values(const struct checkpoint *checkpoint, const struct team *team,
                  struct findings *findings);

/* The bytes against the manifest. `shards`, which may be NULL, name the tensors at a damaged place.
 * Returns the bytes read. */
uint64_t check_checksums(const char *folder, const struct shard_set *shards,
                         const struct team *team, struct reporter *reporter,
                         struct findings *findings);
