/* Brings a plan's files to their final names: a shard as soon as it is durable, with a receipt
 * by which a later run skips it; the rest at the end, in an order that puts config.json last. */
#pragma once

#include "formats/manifest.h"
#include "src/plan/plan.h"
#include "src/stream/destination.h"

struct delivery {
    const char *path, *partial_path;
    const char *receipt_path; /* NULL unless it is a shard */
    struct file_record record;
    bool is_compressed, is_done;
    bool is_due; /* for this run to write */
};

/* One for each of the plan's files, with what earlier runs finished marked as done, and the rest of
 * this run's share as due. They live as long as the destination. */
struct delivery *deliveries_make(struct destination *destination, const struct plan *plan);

/* For a part: makes all other files due, if every shard is done. Returns how many are not. */
size_t deliveries_take_rest(struct delivery *deliveries, const struct plan *plan);

/* Takes a file that is durable under its partial name. Threads may deliver different files. */
int deliver(struct delivery *delivery, struct error *err);

/* Once every file is delivered. */
int publish(struct destination *destination, const struct plan *plan,
            const struct delivery *deliveries, struct error *err);
