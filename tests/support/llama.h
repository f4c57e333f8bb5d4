/* Small random models of the Llama family. */
#pragma once

#include "tests/support/model.h"

/* Any member may be left zero. */
struct llama {
    size_t layers, hidden, intermediate, vocabulary; /* 2, 64, 96 and 50 */
    size_t experts;                                  /* none: a dense MLP */
    enum dtype dtype;                                /* BF16 */
    bool is_fp8;                                     /* projections in blocks of 128 x 128 */
    bool is_sharded;                                 /* a shard a layer, and one for the head */
    bool is_tied;                                    /* no tensor for the head */
    uint64_t seed;
};

struct model *make_llama(struct llama llama);

#define LLAMA(...) make_llama((struct llama){ __VA_ARGS__ })
