#include "src/plan/footprint.h"

#include <math.h>

#include "src/model/architecture.h"
#include "src/model/settings.h"

enum { MAX_SIZE = 1 << 19, MAX_LAYERS = 4096, MOST_DEVICES = 1024 };

/* ---- The KV cache of any family, by its config ---- */

/* Values that are dealt to the devices by key head, and values that each device holds whole. */
struct cache_width {
    uint64_t kv_heads;
    double per_head, shared;
};

/* A window or a recurrent state does not grow with the context. */
struct layer_cache {
    struct cache_width per_token, per_sequence;
};

enum layer_type { LAYER_FULL, LAYER_WINDOWED, LAYER_RECURRENT };

/* Some families have their own. */
static uint64_t usual_head_width(const struct checkpoint *checkpoint, uint64_t hidden,
                                 uint64_t heads)
{
    struct architecture known;
    struct error unknown = { 0 };

    return architecture_read(&known, checkpoint, &unknown) ? MAX(hidden / heads, 1)
                                                           : known.head_width;
}

static double size_or_zero(json_object *config, const char *key)
{
    return fmin(fmax(json_number(config, key, 0), 0), MAX_SIZE);
}

/* NULL if the list is absent or too short. */
static json_object *entry_at(json_object *config, const char *list, size_t layer)
{
    json_object *entries = json_member(config, list);

    return layer < json_length(entries) ? json_object_array_get_idx(entries, layer) : NULL;
}

/* Without a list of types, a period says which layers are full: the last of each. */
static enum layer_type type_of(json_object *config, size_t layer)
{
    const char *stated = json_text(entry_at(config, "layer_types", layer));
    uint64_t linear_period = (uint64_t)size_or_zero(config, "full_attention_interval");
    uint64_t window_period = (uint64_t)size_or_zero(config, "sliding_window_pattern");

    if (stated && matches_any(stated, LIST("linear_attention", "mamba", "conv")))
        return LAYER_RECURRENT;
    if (stated)
        return text_is(stated, "sliding_attention") ? LAYER_WINDOWED : LAYER_FULL;
    if (linear_period && (layer + 1) % linear_period)
        return LAYER_RECURRENT;
    if (!window_period && config_is_family(config, LIST("gemma3*")))
        window_period = 6;
    return window_period && (layer + 1) % window_period ? LAYER_WINDOWED : LAYER_FULL;
}

/* An indexer caches a key of its own. GLM-5.2's layers may share the one before. */
static double indexer_values(json_object *config, size_t layer)
{
    bool is_shared = text_is(json_text(entry_at(config, "indexer_types", layer)), "shared");

    return is_shared ? 0 : size_or_zero(config, "index_head_dim");
}

/* DeepSeek-V4: one head is both key and value. A layer keeps a window of it, and one entry pooled
 * from each `ratio` tokens; those that pool 4 have an indexer. */
static struct layer_cache pooled_layer(json_object *config, size_t layer)
{
    double ratio = json_object_get_double(entry_at(config, "compress_ratios", layer));
    double width = size_or_zero(config, "head_dim");
    struct layer_cache cache = { .per_sequence.shared =
                                     width * size_or_zero(config, "sliding_window") };

    if (ratio >= 1)
        cache.per_token.shared = (width + (ratio == 4 ? indexer_values(config, layer) : 0)) / ratio;
    return cache;
}

/* Gated DeltaNet keeps a square F32 state for each value head: two 16-bit values an element. */
static struct layer_cache recurrent_layer(json_object *config)
{
    double state =
        size_or_zero(config, "linear_key_head_dim") * size_or_zero(config, "linear_value_head_dim");

    return (struct layer_cache){
        .per_sequence = { (uint64_t)size_or_zero(config, "linear_num_value_heads"), 2 * state, 0 }
    };
}

/* `usual` is a token's keys and values in a layer like any other. */
static struct layer_cache layer_cache_of(json_object *config, size_t layer,
                                         struct cache_width usual)
{
    enum layer_type type = type_of(config, layer);
    double window = size_or_zero(config, "sliding_window");

    if (json_member(config, "compress_ratios"))
        return pooled_layer(config, layer);
    if (type == LAYER_RECURRENT)
        return recurrent_layer(config);
    if (type == LAYER_WINDOWED && window > 0)
        return (struct layer_cache){ .per_sequence = { usual.kv_heads, usual.per_head * window,
                                                       usual.shared * window } };
    /* Gemma 4's full layers have heads of their own. */
    if (size_or_zero(config, "global_head_dim") > 0)
        usual.per_head = 2 * size_or_zero(config, "global_head_dim");
    if (size_or_zero(config, "num_global_key_value_heads") > 0)
        usual.kv_heads = (uint64_t)size_or_zero(config, "num_global_key_value_heads");
    usual.shared += indexer_values(config, layer);
    return (struct layer_cache){ .per_token = usual };
}

static const char *unread_key(json_object *config)
{
    const char *const *keys =
        LIST("hybrid_override_pattern", "hybrid_layer_pattern", "layers_block_type",
             "linear_attn_config", "attn_layer_period", "attn_type_list", "attention_chunk_size",
             "num_kv_shared_layers");

    while (*keys && !json_object_get_boolean(json_member(config, *keys)) &&
           !json_length(json_member(config, *keys)) && !json_members(json_member(config, *keys)))
        keys++;
    return *keys;
}

static struct cache_width read_usual_width(const struct attention_shape *shape,
                                           const struct checkpoint *checkpoint,
                                           const struct settings *settings)
{
    uint64_t hidden = read_size(
        settings, first_key(settings, LIST("hidden_size", "n_embd", "d_model")), 0, MAX_SIZE);

    /* Every head reads MLA's latent, so each device has all of it. */
    if (json_member(settings->config, "kv_lora_rank"))
        return (struct cache_width){ .shared =
                                         (double)read_size(settings, "kv_lora_rank", 0, MAX_SIZE) +
                                         size_or_zero(settings->config, "qk_rope_head_dim") };
    uint64_t width = read_size(settings, "head_dim",
                               usual_head_width(checkpoint, hidden, shape->heads), MAX_SIZE);
    return (struct cache_width){ shape->kv_heads, 2 * (double)width, 0 };
}

static double values_on_one(struct cache_width width, unsigned devices)
{
    return width.shared + (double)divide_up(width.kv_heads, devices) * width.per_head;
}

/* Of all layers, on one device. */
struct cache_values {
    double per_token, per_sequence;
};

static struct cache_values cache_on_one(const struct attention_shape *shape, unsigned devices)
{
    struct cache_values values = { 0 };

    for (size_t i = 0; i < shape->layer_count; i++) {
        values.per_token += values_on_one(shape->layers[i].per_token, devices);
        values.per_sequence += values_on_one(shape->layers[i].per_sequence, devices);
    }
    return values;
}

/* vLLM takes the least of the families' keys for it. */
static uint64_t context_limit(json_object *config)
{
    uint64_t limit = longest_context(config);

    for (const char *const *key = LIST("n_positions", "max_seq_len", "seq_length"); *key; key++) {
        uint64_t stated = (uint64_t)fmin(fmax(json_number(config, *key, 0), 0), UINT32_MAX);
        if (stated && (!limit || stated < limit))
            limit = stated;
    }
    return limit;
}

int attention_shape_read(struct attention_shape *shape, const struct checkpoint *checkpoint,
                         struct arena *arena, struct error *err)
{
    json_object *config = config_of_text_model(checkpoint->config);
    struct settings settings = { config, checkpoint->folder, err };

    *shape = (struct attention_shape){
        .layer_count = read_size(
            &settings,
            first_key(&settings, LIST("num_hidden_layers", "num_layers", "n_layer", "n_layers")), 0,
            MAX_LAYERS),
        .heads = read_size(&settings,
                           first_key(&settings, LIST("num_attention_heads", "n_head", "n_heads")),
                           0, MAX_SIZE),
        .longest = context_limit(config),
        .unread_key = unread_key(config),
    };
    shape->kv_heads = read_size(
        &settings, first_key(&settings, LIST("num_key_value_heads", "multi_query_group_num")),
        shape->heads, MAX_SIZE);

    struct cache_width usual = read_usual_width(shape, checkpoint, &settings);
    shape->layers = arena_allocate(arena, shape->layer_count, sizeof *shape->layers);
    for (size_t i = 0; i < shape->layer_count; i++)
        shape->layers[i] = layer_cache_of(config, i, usual);
    /* If no layer's cache grows, count that of one, so that a context has a cost. */
    if (cache_on_one(shape, 1).per_token == 0)
        shape->layers[0].per_token = usual;
    return has_error(err) ? -1 : 0;
}

bool can_split(const struct attention_shape *shape, unsigned devices)
{
    return shape->heads % devices == 0 &&
           (shape->kv_heads % devices == 0 || devices % shape->kv_heads == 0);
}

/* ---- The weights, and the room that they leave ---- */

/* `module` is the piece's name without its last part. */
static uint64_t *share_for(struct footprint *footprint, const struct piece *piece,
                           const char *module)
{
    enum split split = split_of(module);
    bool is_weight = piece->shape.rank > 1 && piece->shape.dims[piece->shape.rank - 1] > 1;

    if (split == SPLIT_ROWS || stacks_experts(piece->name, piece->shape))
        return &footprint->split;
    if (split == SPLIT_KEY_HEADS)
        return &footprint->by_kv_head;
    /* With the columns shared out, each device needs the scale and bias of every row. */
    return split == SPLIT_COLUMNS && is_weight ? &footprint->split : &footprint->copied;
}

struct footprint footprint_of(const struct plan *plan)
{
    struct footprint footprint = { .dtype = plan->dtype };

    for (const struct planned_file *file = plan->files.items;
         file < plan->files.items + plan->shard_count; file++)
        for (const struct piece *piece = file->pieces + 1; piece < file->pieces + file->piece_count;
             piece++)
            *share_for(&footprint, piece, module_of(piece->name).text) += piece->size;
    return footprint;
}

uint64_t allowance_bytes(const struct deployment *deployment)
{
    unsigned unused_percent = 100 - server_of(&deployment->target)->memory_percent;

    return deployment->device_bytes / 100 * unused_percent + RUNTIME_GIB * GIB;
}

struct device_load load_of(const struct deployment *deployment, struct footprint footprint,
                           unsigned devices)
{
    struct cache_values cache = cache_on_one(&deployment->shape, devices);
    uint64_t sequence_bytes =
        (uint64_t)fmin(cache.per_sequence, 0x1p60) * dtype_bytes(footprint.dtype);
    struct device_load load = {
        .weight_bytes = footprint.copied + divide_up(footprint.split, devices) +
                        divide_up(footprint.by_kv_head, MIN(devices, deployment->shape.kv_heads)),
        .token_bytes = (uint64_t)ceil(cache.per_token) * dtype_bytes(footprint.dtype),
    };
    uint64_t taken = allowance_bytes(deployment) + load.weight_bytes;
    uint64_t room = taken < deployment->device_bytes ? deployment->device_bytes - taken : 0;

    if (server_halves_cache(&deployment->target))
        room /= 2;
    if (room > sequence_bytes)
        load.cache_tokens = (room - sequence_bytes) / load.token_bytes;
    return load;
}

unsigned least_devices(const struct deployment *deployment, struct footprint footprint,
                       uint64_t context)
{
    for (unsigned devices = 1; devices <= MOST_DEVICES; devices++)
        if (can_split(&deployment->shape, devices) &&
            load_of(deployment, footprint, devices).cache_tokens >= context)
            return devices;
    return 0;
}
