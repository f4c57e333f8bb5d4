/* The contents of a model's files, downloaded as they are read.
 *
 * At first a job only peeks: it gets the ranges that it reads, such as headers. Once it says which
 * files it expects to read, it gets whole files that have the hub's hash, ahead of need, and a file
 * that it no longer expects is deleted. */
#pragma once

#include "base/input.h"
#include "formats/hub/client.h"

/* How many shards are on disk at once, unless one step of the job needs more. */
enum { STAGED_SHARDS = 3 };

/* For many peeks, each of which waits for the network. */
enum { PEEKING_THREADS = 16 };

/* Downloads go into `folder`, where those of an earlier run are taken up. `path` is the hub's for
 * the commit's files, and `name` the model's. All arguments must outlive the staging. */
struct staging *staging_open(struct hub_client *client, const char *name, const char *path,
                             const hub_entry_list *entries, const char *folder,
                             struct reporter *reporter);
void staging_close(struct staging *staging);

struct remote_file *staging_file(struct staging *staging, size_t entry);

/* Of one model, in the order in which they will be read. Starts zeroed; free `items`. */
typedef ARRAY(struct remote_file *) file_queue;

/* Passes over files that are not staged, and those that the queue has. */
void file_queue_add(file_queue *queue, const struct input_file *file);
uint64_t file_queue_bytes(const file_queue *queue);

/* These are to be on disk from now on, and no others. */
void staging_expect(const file_queue *queue);

/* The rest take any staged file of the model. */

/* From now on nothing is deleted, for a job that reads the model several times. */
void staging_keep_all(const struct input_file *file);

/* Where downloads lie, and the room that those there take. */
const char *staging_folder(const struct input_file *file);
uint64_t staging_bytes(const struct input_file *file);

/* For bytes that are all but certain, of which there are too many to peek at. If the file
 * proves to have others, its download fails. Returns false, and does nothing, for a local file. */
bool staging_assume(const struct input_file *file, uint64_t offset, const void *bytes, size_t size);
