/* What a model takes of each device under tensor parallelism, and what that leaves. */
#pragma once

#include "src/fit/cache.h"
#include "src/plan/plan.h"

/* What a server is taken to need for activations and communication. */
enum { RUNTIME_GIB = 1 };

/* A plan's bytes, by how servers split them. */
struct footprint {
    uint64_t split;      /* over all devices */
    uint64_t by_kv_head; /* over at most as many as there are key heads */
    uint64_t copied;     /* whole on each */
    enum dtype dtype;
};

struct footprint footprint_of(const struct plan *plan);
uint64_t weight_bytes(struct footprint footprint, const struct attention_shape *shape,
                      unsigned devices);

/* A server on devices of one size. */
struct deployment {
    struct target target;
    uint64_t device_bytes;
    struct attention_shape shape;
};

/* Of each device: what the server leaves unused, and RUNTIME_GIB. */
uint64_t allowance_bytes(const struct deployment *deployment);

/* How many tokens of cache there is room for, beside one sequence's windows and states. */
uint64_t cache_room(const struct deployment *deployment, struct footprint footprint,
                    unsigned devices);

/* The fewest that have room for `context` tokens; 0 if no number will do. */
unsigned least_devices(const struct deployment *deployment, struct footprint footprint,
                       uint64_t context);

/* A context that nearly any deployment has room for. */
uint64_t modest_context(const struct attention_shape *shape);
