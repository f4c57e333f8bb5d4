/* In place of client.c, in a build without libcurl. No client opens, so the rest is never called.
 */
#include <stdlib.h>

#include "formats/hub/client.h"

struct hub_client *hub_client_open(const char *name, struct reporter *reporter, struct error *err)
{
    (void)reporter;
    error_add(err, BLAME_INPUT,
              "%s: this requant was built without libcurl, so it cannot download; download the "
              "model and give its folder, or build again with libcurl's and OpenSSL's headers",
              name);
    return NULL;
}

void hub_client_close(struct hub_client *client)
{
    (void)client;
}

int hub_get_answer(struct hub_client *client, const char *path, struct buffer *out,
                   const char **next_query, struct arena *arena, struct error *err)
{
    (void)client, (void)path, (void)out, (void)next_query, (void)arena, (void)err;
    abort();
}

int hub_download(struct hub_client *client, struct hub_transfer transfer, struct error *err)
{
    (void)client, (void)transfer, (void)err;
    abort();
}

int hub_has_hash(int fd, const struct hub_entry *entry)
{
    (void)fd, (void)entry;
    abort();
}
