/* What a model takes of each device under tensor, data and expert parallelism, and what that
 * leaves. */
#pragma once

#include "src/plan/kv_cache.h"
#include "src/plan/plan.h"

/* What a server is taken to need for activations and communication. */
enum { RUNTIME_GIB = 1 };

/* A model that a server is to hold on devices of one size. */
struct deployment {
    struct target target;
    uint64_t device_bytes;
    json_object *config; /* of the text model */
    struct kv_cache cache;
    uint64_t experts; /* routed ones, in a layer; 0 for a dense model */
};

/* Reads all but the target and the size. What it allocates lives in `arena`. */
int deployment_read(struct deployment *deployment, const struct checkpoint *checkpoint,
                    struct arena *arena, struct error *err);

/* Of each device: what the server leaves unused, and RUNTIME_GIB. */
uint64_t allowance_bytes(const struct deployment *deployment);

/* Something that cannot be dealt evenly: "40 heads", to so many devices. */
struct uneven {
    const char *what; /* NULL if the server can split the model so */
    uint64_t count;
    unsigned devices;
};

struct uneven uneven_part(const struct deployment *deployment, struct parallelism parallelism);

/* A plan's bytes, by how servers split them. */
struct footprint {
    uint64_t split;      /* over the devices of a data-parallel rank */
    uint64_t by_kv_head; /* over at most as many as there are key heads */
    uint64_t copied;     /* whole on each */
    uint64_t shared_experts;
    uint64_t experts;        /* over all devices */
    uint64_t expert_vectors; /* whole on each device that has a part of the expert */
    enum dtype dtype;
    bool has_8_bit_cache;

    /* 4-bit rows are cut only between their groups, or the shares of their scale_bias. The devices
     * must divide these counts; 0 where there are no such rows. */
    uint64_t row_parts, expert_row_parts;
};

struct footprint footprint_of(const struct plan *plan);
bool can_cut_rows(struct footprint footprint, struct parallelism parallelism);

/* On the fullest of the devices that share a model. */
struct device_load {
    uint64_t weight_bytes;
    uint64_t token_bytes, sequence_bytes; /* of cache; the second has states and full windows */
    uint64_t cache_tokens; /* of one sequence, that a data-parallel rank has room for */
};

struct device_load load_of(const struct deployment *deployment, struct footprint footprint,
                           struct parallelism parallelism);

/* The most that the plan's shards may grow to by --max-size, and leave room for `context` tokens
 * whichever layers are raised; 0 if none can be. */
uint64_t largest_size(const struct deployment *deployment, const struct plan *plan,
                      struct parallelism parallelism, uint64_t context);

/* The fewest that have room for `context` tokens, if only the tensor-parallel size of `parallelism`
 * may change; 0 if no number will do. */
unsigned least_devices(const struct deployment *deployment, struct footprint footprint,
                       struct parallelism parallelism, uint64_t context);

/* For a mixture, with data and expert parallelism: of the ways to use the fewest devices, from
 * `least` to `most`, that have room for `context` tokens, the one whose caches hold most in all.
 * Its sizes are 0 if there is none. */
struct parallelism roomiest_parallelism(const struct deployment *deployment,
                                        struct footprint footprint, unsigned least, unsigned most,
                                        uint64_t context);

/* The most that those two try. */
enum { MOST_DEVICES = 1024 };
