#include "src/calibrate/fingerprint.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/parallel.h"
#include "formats/hub/staging.h"

/* Changing any of these would orphan the statistics files that users have. */
#define READ_BUDGET (64 * MIB)
#define MOST_PER_TENSOR MIB
enum { MOST_TENSORS_READ = 8192 };

/* The few settings that version 1 of the statistics file covers. */
static uint64_t hash_first_settings(const struct architecture *sizes)
{
    const struct rope *rope = &sizes->rope;
    double numbers[] = { (double)sizes->depth,
                         (double)sizes->heads,
                         (double)sizes->window,
                         sizes->epsilon,
                         rope->theta,
                         rope->factor,
                         rope->scaling,
                         rope->amplitude,
                         rope->slow_turns,
                         rope->fast_turns,
                         rope->scaling ? rope->original_length : 0,
                         (double)rope->width,
                         sizes->attention_scale,
                         (double)sizes->window_limit,
                         (double)sizes->routing.top_k,
                         (double)sizes->routing.kept_groups,
                         sizes->routing.scale,
                         sizes->routing.normalizes };

    return XXH3_64bits_withSeed(
        numbers, sizeof numbers,
        XXH3_64bits(sizes->family->model_type, strlen(sizes->family->model_type)));
}

/* Adds a setting to a hash, in any order. One that is 0 adds nothing, so a new setting leaves the
 * fingerprints of the models that do without it.
 *
 * The functions below call this from an initializer without designators, in the order of the
 * struct's members. So a member that is added to the struct, but not here, stops the build with a
 * "missing initializer". The result, always 0, only serves that. */
static int cover(uint64_t *hash, const char *name, double value)
{
    if (value != 0)
        *hash += XXH3_64bits_withSeed(&value, sizeof value, XXH3_64bits(name, strlen(name)));
    return 0;
}

static int cover_item(uint64_t *hash, const char *list, size_t index, double value)
{
    char name[64];

    snprintf(name, sizeof name, "%s %zu", list, index);
    return cover(hash, name, value);
}

static int cover_factors(uint64_t *hash, const char *list, const float *factors)
{
    for (size_t i = 0; i < MAX_LONGROPE_PAIRS; i++)
        cover_item(hash, list, i, factors[i]);
    return 0;
}

static struct rope cover_rope(uint64_t *hash, const struct rope *rope)
{
    struct rope covered = {
        cover(hash, "rope width", (double)rope->width),
        cover(hash, "interleaved", rope->is_interleaved),
        cover(hash, "scaling", rope->scaling),
        cover(hash, "theta", rope->theta),
        cover(hash, "factor", rope->factor),
        cover(hash, "original length", rope->scaling ? rope->original_length : 0),
        cover(hash, "slow turns", rope->slow_turns),
        cover(hash, "fast turns", rope->fast_turns),
        cover(hash, "rounds ramp", rope->rounds_ramp),
        cover(hash, "amplitude", rope->amplitude),
        { (float)cover_factors(hash, "short factor", rope->short_factors) },
        { (float)cover_factors(hash, "long factor", rope->long_factors) },
        cover(hash, "still pairs", (double)rope->still_pairs),
    };
    return covered;
}

/* Its settings have the same names as the other's, so they go into a hash of their own. */
static struct rope cover_local_rope(uint64_t *hash, const struct rope *rope)
{
    uint64_t own = 0;
    struct rope covered = cover_rope(&own, rope);

    if (own)
        *hash += XXH3_64bits(&own, sizeof own);
    return covered;
}

static struct routing cover_routing(uint64_t *hash, const struct routing *routing)
{
    struct routing covered = {
        cover(hash, "experts", (double)routing->experts),
        cover(hash, "picks", (double)routing->top_k),
        cover(hash, "sigmoid", routing->is_sigmoid),
        cover(hash, "group score", routing->group_score),
        cover(hash, "groups", (double)routing->groups),
        cover(hash, "kept groups", (double)routing->kept_groups),
        cover(hash, "normalizes", routing->normalizes),
        (float)cover(hash, "least sum", routing->least_sum),
        (float)cover(hash, "routed scale", routing->scale),
        cover(hash, "root of softplus", routing->is_root_softplus),
    };
    return covered;
}

static struct architecture cover_architecture(uint64_t *hash, const struct architecture *sizes)
{
    struct architecture covered = {
        NULL, /* the family is among the first settings */
        cover(hash, "vocabulary", (double)sizes->vocabulary),
        cover(hash, "hidden", (double)sizes->hidden),
        cover(hash, "intermediate", (double)sizes->intermediate),
        cover(hash, "depth", (double)sizes->depth),
        cover(hash, "heads", (double)sizes->heads),
        cover(hash, "kv heads", (double)sizes->kv_heads),
        cover(hash, "head width", (double)sizes->head_width),
        cover(hash, "value width", (double)sizes->value_width),
        cover(hash, "epsilon", sizes->epsilon),
        cover(hash, "attention scale", sizes->attention_scale),
        cover_rope(hash, &sizes->rope),
        cover(hash, "head norms", sizes->has_qk_norms),
        cover(hash, "tied", sizes->is_tied),
        0,    /* window: the sublayers have the outcome of these three */
        0,    /* window_limit */
        NULL, /* layer_types */
        cover(hash, "q rank", (double)sizes->q_rank),
        cover(hash, "kv rank", (double)sizes->kv_rank),
        cover_routing(hash, &sizes->routing),
        cover(hash, "router bias", sizes->has_router_bias),
        cover(hash, "expert width", (double)sizes->expert_width),
        cover(hash, "shared width", (double)sizes->shared_width),
        0,    /* first_sparse: the sublayers have the outcome of these six */
        0,    /* last_sparse */
        0,    /* sparse_step */
        NULL, /* dense_layers */
        NULL, /* mlp_types */
        0,    /* period */
        cover_local_rope(hash, &sizes->local_rope),
        { cover(hash, "delta key heads", (double)sizes->delta.key_heads),
          cover(hash, "delta value heads", (double)sizes->delta.value_heads),
          cover(hash, "delta key width", (double)sizes->delta.key_width),
          cover(hash, "delta value width", (double)sizes->delta.value_width),
          cover(hash, "delta taps", (double)sizes->delta.taps) },
        cover(hash, "full head width", (double)sizes->full_head_width),
        cover(hash, "full kv heads", (double)sizes->full_kv_heads),
        cover(hash, "keys as values", sizes->has_keys_as_values),
        { 0 }, /* the indexer is not run */
        { (float)cover(hash, "gate limit", sizes->clamped.limit),
          (float)cover(hash, "gate slope", sizes->clamped.slope),
          (float)cover(hash, "gate offset", sizes->clamped.offset) },
        cover(hash, "embedding scale", sizes->embedding_scale - 1),
        cover(hash, "output scale", sizes->output_scale - 1),
        cover(hash, "logit scale", sizes->logit_scale - 1),
        cover(hash, "logit cap", sizes->logit_cap),
        { cover(hash, "streams", (double)sizes->hyper.streams),
          cover(hash, "sinkhorn steps", (double)sizes->hyper.steps),
          (float)cover(hash, "stream epsilon", sizes->hyper.epsilon) },
        NULL, /* pools: the sublayers have the outcome */
        cover(hash, "output groups", (double)sizes->output_groups),
        cover(hash, "output rank", (double)sizes->output_rank),
        0,    /* hashed_layers: the same */
        0,    /* local_heads: these two are of families that are not run */
        NULL, /* sparse_layers */
    };
    return covered;
}

/* The config decides how scales tile a weight, and several sizes of block may fit one grid. */
static uint64_t hash_scale_blocks(const tensor_list *tensors)
{
    uint64_t hash = 0;

    for (const struct tensor *each = tensors->items; each < tensors->items + tensors->count; each++)
        if (each->scale)
            hash += XXH3_64bits_withSeed(&each->grid.block, sizeof each->grid.block,
                                         XXH3_64bits(each->name, strlen(each->name)));
    return hash;
}

static uint64_t hash_all_settings(const struct model *model)
{
    uint64_t hash = hash_scale_blocks(&model->checkpoint->tensors);

    cover_architecture(&hash, &model->architecture);
    for (size_t i = 0; i < model->sublayer_count; i++) {
        cover_item(&hash, "kind", i, model->sublayers[i].block.kind->fingerprint);
        cover_item(&hash, "window", i, (double)model->sublayers[i].window);
    }
    return hash;
}

static int hash_tensor(const struct stored_tensor *tensor, size_t count, uint64_t *hash,
                       struct error *err)
{
    uint64_t name = XXH3_64bits(tensor->name, strlen(tensor->name));
    uint64_t share = MIN(READ_BUDGET / MIN(count, (size_t)MOST_TENSORS_READ), MOST_PER_TENSOR);
    bool is_read = name % count < MOST_TENSORS_READ;
    size_t size = MIN(tensor->size, tensor->shape.rank < 2 ? MOST_PER_TENSOR : is_read * share);
    const char *dtype = dtype_name(tensor->dtype);
    uint8_t *buffer = allocate(size, 1);
    int status =
        input_read(tensor->file, tensor->offset + (tensor->size - size) / 2, buffer, size, err);

    *hash = XXH3_64bits_withSeed(dtype, strlen(dtype), name);
    *hash = XXH3_64bits_withSeed(tensor->shape.dims, tensor->shape.rank * sizeof(uint64_t), *hash);
    *hash = XXH3_64bits_withSeed(buffer, size, *hash);
    free(buffer);
    return status;
}

struct tensor_hashes {
    const stored_tensor_list *tensors;
    _Atomic uint64_t sum; /* so that the order does not matter */
    atomic_bool has_failed;
    struct error *err;
};

static void add_tensor(void *context, size_t index)
{
    struct tensor_hashes *job = context;
    struct error why = { 0 };
    uint64_t one = 0;

    if (job->has_failed)
        return;
    if (hash_tensor(&job->tensors->items[index], job->tensors->count, &one, &why) &&
        !atomic_exchange(&job->has_failed, true))
        *job->err = why;
    job->sum += one;
}

int model_fingerprint(const struct model *model, uint64_t *hash, struct error *err)
{
    struct tensor_hashes job = { &model->checkpoint->shards.tensors,
                                 hash_first_settings(&model->architecture), false, err };

    parallel_for(checkpoint_remote_shard(model->checkpoint) ? PEEKING_THREADS : 1,
                 job.tensors->count, add_tensor, &job);
    *hash = job.sum ^ hash_all_settings(model);
    return job.has_failed ? -1 : 0;
}

uint64_t version_1_fingerprint(const struct model *model, uint64_t hash)
{
    return hash ^ hash_all_settings(model);
}

uint64_t samples_fingerprint(const struct sample_set *samples)
{
    return XXH3_64bits_withSeed(
        samples->ids.items, samples->ids.count * sizeof(uint32_t),
        XXH3_64bits(samples->all.items, samples->all.count * sizeof(struct sample)));
}
