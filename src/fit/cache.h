/* What the KV cache of any family takes, by its config. */
#pragma once

#include "base/report.h"
#include "formats/checkpoint.h"

/* Values that are dealt to the devices by key head, and values that each device holds whole. */
struct cache_width {
    uint64_t kv_heads;
    double per_head, shared;
};

/* A window or a recurrent state does not grow with the context. */
struct layer_cache {
    struct cache_width per_token, per_sequence;
};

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

/* On one device. */
uint64_t cache_bytes_per_token(const struct attention_shape *shape, enum dtype dtype,
                               unsigned devices);
uint64_t cache_bytes_per_sequence(const struct attention_shape *shape, enum dtype dtype,
                                  unsigned devices);
