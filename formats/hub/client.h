/* Requests to the Hugging Face Hub or a mirror of it. This is the only code that uses the network.
 * Several threads may share a client. */
#pragma once

#include <stdatomic.h>

#include "base/report.h"
#include "formats/hub/listing.h"

struct hub_client;

/* `name` is the model's, for messages. NULL on failure, as in a build without libcurl. */
struct hub_client *hub_client_open(const char *name, struct reporter *reporter, struct error *err);
void hub_client_close(struct hub_client *client);

/* Puts the answer at a path of the API into `out`. If there are more pages, `next_query` gets the
 * query of the next; else NULL. */
int hub_get_answer(struct hub_client *client, const char *path, struct buffer *out,
                   const char **next_query, struct arena *arena, struct error *err);

/* Some bytes of a file. After a fault the transfer goes on from where it was. */
struct hub_transfer {
    const char *path; /* on the hub, encoded */
    const char *file; /* for messages */
    uint64_t begin, end;
    int fd; /* gets each byte at its own offset */
    const char *fd_path;
    const atomic_bool *is_cancelled; /* or NULL */
};

int hub_download(struct hub_client *client, struct hub_transfer transfer, struct error *err);

/* Whether the file at `fd` has the entry's hash; or -1 and errno. */
int hub_has_hash(int fd, const struct hub_entry *entry);
