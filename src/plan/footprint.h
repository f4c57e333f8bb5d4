/* What a model takes of each device under tensor parallelism, and what that leaves. */
#pragma once

#include "src/plan/plan.h"

/* What a server is taken to need for activations and communication. */
enum { RUNTIME_GIB = 1 };

struct attention_shape {
    uint64_t heads, kv_heads;
    uint64_t longest; /* context that the model allows; 0 if it does not say */
    struct layer_cache *layers;
    size_t layer_count;
    const char *unread_key; /* tells of layers that cache less, in a way that we do not read */
};

/* The layers live in `arena`. */
int attention_shape_read(struct attention_shape *shape, const struct checkpoint *checkpoint,
                         struct arena *arena, struct error *err);

/* Servers deal whole heads to the devices, and copy a key head that several need. */
bool can_split(const struct attention_shape *shape, unsigned devices);

/* A plan's bytes, by how servers split them. */
struct footprint {
    uint64_t split;      /* over all devices */
    uint64_t by_kv_head; /* over at most as many as there are key heads */
    uint64_t copied;     /* whole on each */
    enum dtype dtype;
};

struct footprint footprint_of(const struct plan *plan);

/* A server on devices of one size. */
struct deployment {
    struct target target;
    uint64_t device_bytes;
    struct attention_shape shape;
};

/* Of each device: what the server leaves unused, and RUNTIME_GIB. */
uint64_t allowance_bytes(const struct deployment *deployment);

/* On each of the devices that share a model. */
struct device_load {
    uint64_t weight_bytes, token_bytes; /* the second, of cache */
    uint64_t cache_tokens; /* that there is room for, beside one sequence's windows and states */
};

struct device_load load_of(const struct deployment *deployment, struct footprint footprint,
                           unsigned devices);

/* The fewest that have room for `context` tokens; 0 if no number will do. */
unsigned least_devices(const struct deployment *deployment, struct footprint footprint,
                       uint64_t context);

/* A context that nearly any deployment has room for. */
enum { MODEST_CONTEXT = 4096 };

static inline uint64_t within_longest(const struct attention_shape *shape, uint64_t context)
{
    return shape->longest ? MIN(context, shape->longest) : context;
}
