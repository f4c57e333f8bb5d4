/* The output folder: whose it is, what must go before we write, and the lock on it. */
#pragma once

#include "formats/manifest.h"

#define STATISTICS_NAME "statistics.safetensors"
#define WORK_NAME "best.work"

enum destination_state {
    DESTINATION_NEW,      /* absent or empty */
    DESTINATION_OURS,     /* begun, or finished, by a run of the same identity */
    DESTINATION_REPLACED, /* someone else's, and to be cleared */
};

struct destination {
    struct arena arena;
    const char *path, *run_folder;
    json_object *identity; /* not owned */
    bool force;
    bool needs_statistics; /* of its own, in the run folder */
    enum destination_state state;
    ARRAY(const char *) stale; /* paths to remove before writing, in order */
    int lock;
};

/* Looks, and changes nothing. Close the destination even after a failure. */
int destination_open(struct destination *destination, const char *path, json_object *identity,
                     bool force, bool needs_statistics, struct error *err);
void destination_close(struct destination *destination);

/* Free space, counting what the stale files hold. */
uint64_t destination_free_bytes(struct destination *destination);

/* Creates and locks the folder, removes the stale files and records the identity. */
int destination_claim(struct destination *destination, struct error *err);

/* Removes the files by which a loader takes the folder for a model. */
int destination_unpublish(struct destination *destination, struct error *err);

/* Records that this run cannot finish as it is, so that another may take the folder unforced. */
void destination_abandon(struct destination *destination);

/* Paths in the folder and in its run folder, which live as long as the destination. */
const char *destination_path(struct destination *destination, const char *name);
const char *destination_run_path(struct destination *destination, const char *name);
