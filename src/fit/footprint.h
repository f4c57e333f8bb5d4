/* What a model takes of each device under tensor parallelism. */
#pragma once

#include "src/plan/plan.h"

/* The attention of any family, as far as the cache and the split care. */
struct attention_shape {
    uint64_t layers, heads, kv_heads, head_width;
    uint64_t latent_width; /* of MLA's cache; or 0 */
    uint64_t longest;      /* context that the model allows; 0 if it does not say */
};

int attention_shape_read(struct attention_shape *shape, const struct checkpoint *checkpoint,
                         struct error *err);

/* Servers deal whole heads to the devices, and copy a key head that several need. */
bool can_split(const struct attention_shape *shape, unsigned devices);

/* Of one token, on one device. */
uint64_t cache_bytes(const struct attention_shape *shape, enum dtype dtype, unsigned devices);

/* A plan's bytes, by how servers split them. */
struct footprint {
    uint64_t split;      /* over all devices */
    uint64_t by_kv_head; /* over at most as many as there are key heads */
    uint64_t copied;     /* whole on each */
};

struct footprint footprint_of(const struct plan *plan);
uint64_t weight_bytes(struct footprint footprint, const struct attention_shape *shape,
                      unsigned devices);
