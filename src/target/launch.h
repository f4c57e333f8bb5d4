/* How each server is started, and how much of a device it takes by default. */
#pragma once

#include "src/target/target.h"

struct launch {
    const char *path;
    struct folder_traits traits;
    enum dtype dtype;
    unsigned devices; /* that share the model */
    uint64_t context; /* in tokens; 0 for all that the model allows */
};

/* The command, or for MindIE the settings. With no engine it is vLLM's. */
const char *launch_command(const struct target *target, const struct launch *launch,
                           struct arena *arena);

/* The percentage of a device's memory that the server uses. */
unsigned server_memory_percent(const struct target *target);

/* Whether it gives the KV cache only half of what is then left beside the weights. */
bool server_halves_cache(const struct target *target);
