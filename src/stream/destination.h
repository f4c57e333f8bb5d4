/* The output folder: whose it is, what must go before we write, and the locks that keep other runs
 * out of our share. */
#pragma once

#include "formats/manifest.h"
#include "formats/run_folder.h"
#include "src/stream/shares.h"

/* In the run folder. */
#define STATISTICS_NAME "statistics.safetensors"
#define WORK_NAME "best.work"

enum destination_state {
    DESTINATION_NEW,      /* absent or empty */
    DESTINATION_OURS,     /* begun, or finished, by a run of the same identity */
    DESTINATION_RELEASED, /* finished by the same command under an earlier release */
    DESTINATION_REPLACED, /* someone else's, and to be cleared */
};

/* The run that wants the folder. */
struct run {
    json_object *identity; /* the destination releases it */
    bool force;
    bool needs_statistics; /* of its own, in the run folder */
    struct part part;
    const unsigned *owners; /* for a part: from shares_deal() */
    size_t shard_count;
};

/* Whether one of the plan's files is for this run to write. A part has only shards. */
static inline bool is_in_share(const struct run *run, size_t file)
{
    return !run->part.count || (file < run->shard_count && run->owners[file] == run->part.number);
}

struct destination {
    struct arena arena;
    const char *path, *run_folder;
    struct run run;
    enum destination_state state;
    bool keeps_calibration;    /* an unfinished one in the run folder is this run's */
    uint64_t kept_bytes;       /* of that */
    ARRAY(const char *) stale; /* paths to remove before writing, in order */
    int lock;
    bool lacks_locks;
    uint32_t token; /* of this process */
};

/* Looks, and changes nothing. Close the destination even after a failure. */
int destination_open(struct destination *destination, const char *path, struct run run,
                     struct error *err);
void destination_close(struct destination *destination);

/* Whether the folder holds a run, finished or not, with this value of an option. */
bool run_has_option(const char *path, const char *option, const char *value);

/* Whether the shard is there at its size, and begins with `header` unless that is NULL. */
bool destination_has_shard(struct destination *destination, const struct file_record *record,
                           const void *header, size_t header_size);

/* Free space, counting what the stale files and a kept calibration hold. */
uint64_t destination_free_bytes(struct destination *destination);

/* Paths in the folder and in its run folder, which live as long as the destination. */
const char *destination_path(struct destination *destination, const char *name);
const char *destination_run_path(struct destination *destination, const char *name);

/* A temporary name that no other process uses: even where locks do not work, none can put
 * another's unfinished file in place. */
const char *destination_partial_path(struct destination *destination, const char *stem);

/* Creates the folder, locks the run's share of it, removes the stale files and records the
 * identity. It is then ours. */
int destination_claim(struct destination *destination, struct error *err);

/* Waits until no other part is claiming or publishing, and keeps them out until the close. */
void destination_await_turn(struct destination *destination);

/* Removes the files by which a loader takes the folder for a model. */
int destination_unpublish(struct destination *destination, struct error *err);

/* Records that this run cannot finish as it is, so that another may take the folder unforced. */
void destination_abandon(struct destination *destination);
