/* For a source on the hub: checks the room for its shards, and says up front what a job downloads.
 * With a local source, these do nothing. */
#pragma once

#include "src/model/model.h"

struct download_need {
    uint64_t pass_bytes; /* that one reading of the source needs; 0 for all of its shards */
    uint64_t peak_bytes; /* on disk at once, if each shard goes after use */
    unsigned passes;
    const char *output; /* the job's own, or NULL */
    uint64_t output_bytes;
};

/* A source that is read several times is kept if there is room for it, and else fetched again. */
int prepare_downloads(const struct checkpoint *source, struct download_need need,
                      struct reporter *reporter, struct error *err);

/* For a job that runs the model so many times, and writes little. */
int prepare_runs(const struct model *model, unsigned passes, struct reporter *reporter,
                 struct error *err);

/* For a run that its job has counted among its passes already. */
int check_room_for_run(const struct model *model, struct error *err);

/* For a job that reads the shards in no order. */
int download_whole(const struct checkpoint *source, struct reporter *reporter, struct error *err);
