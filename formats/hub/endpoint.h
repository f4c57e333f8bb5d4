/* Which hub to ask, and as whom: the settings that the hub's own client takes from the environment.
 */
#pragma once

#include "base/text.h"

struct endpoint {
    const char *url;          /* with no closing slash */
    const char *token;        /* or NULL */
    const char *certificates; /* a file; or NULL for libcurl's own */
};

/* `name` is the model's, for messages. */
int endpoint_read(struct endpoint *out, const char *name, struct arena *arena, struct error *err);
