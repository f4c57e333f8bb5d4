/* A run's identity: all that decides its output bytes, and nothing else (no paths, no thread
 * counts). Only runs of one identity may add to one folder. */
#pragma once

#include "base/report.h"
#include "src/plan/plan.h"

/* Raise this whenever the same identity and statistics would give other bytes, or a file in the run
 * folder changes its meaning. */
#define RUN_VERSION 2

/* The value of the option "recipe". A run without it quantizes what the vendor leaves float. */
#define RECIPE_FOLLOWED "vendor"

/* An option that a run lacks if it only rounds its MTP layer. */
#define MTP_OPTION "prediction layer"
#define MTP_CALIBRATED "calibrated"

/* An option that a run lacks unless it calibrates with BF16 products. */
#define PRECISION_OPTION "precision"

/* An object of "format_version", "options", "source" and "copies", which the caller releases.
 * `calibration` is a hash of the calibration text or the statistics, or 0. */
json_object *identity_make(const struct plan *plan, const struct side_files *side,
                           uint64_t calibration);

/* What differs between the options and the sources of two identities; empty if nothing does. */
struct name_list identity_changes(json_object *before, json_object *now);

/* Whether the shards that its run has finished are those that this release would write. */
bool identity_can_continue(json_object *identity);

/* Whether an earlier release wrote `before` for the command that gives `now`. */
bool identity_is_older_twin(json_object *before, json_object *now);
