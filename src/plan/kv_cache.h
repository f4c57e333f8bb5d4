/* What a server keeps of a sequence in each layer, for any family, by its config. */
#pragma once

#include "formats/checkpoint.h"

struct kv_cache {
    uint64_t heads, kv_heads;
    uint64_t longest; /* context that the model allows; 0 if it does not say */
    uint64_t window;  /* the most tokens that a windowed or chunked layer keeps */
    struct layer_cache *layers;
    size_t layer_count;
    const char *unread_key; /* tells of layers that cache less, in a way that we do not read */
};

/* The layers live in `arena`. */
int kv_cache_read(struct kv_cache *cache, const struct checkpoint *checkpoint, struct arena *arena,
                  struct error *err);

/* Of all layers, on one device. */
struct cache_bytes {
    uint64_t per_token;
    uint64_t per_window_token; /* more, for each token of a sequence until its window is full */
    uint64_t per_sequence;     /* recurrent states, and tokens that are not pooled yet */
};

struct cache_bytes kv_cache_bytes(const struct kv_cache *cache, unsigned tensor_parallel_size,
                                  enum dtype dtype, bool is_8_bit);

/* The length of the longest sequence that `room` bytes hold. */
uint64_t kv_cache_tokens(const struct kv_cache *cache, struct cache_bytes bytes, uint64_t room);

/* A context that nearly any deployment has room for. */
enum { MODEST_CONTEXT = 4096 };

static inline uint64_t within_longest(const struct kv_cache *cache, uint64_t context)
{
    return cache->longest ? MIN(context, cache->longest) : context;
}
