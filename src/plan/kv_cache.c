#include "src/plan/kv_cache.h"

#include <math.h>
#include <string.h>

#include "src/model/architecture.h"
#include "src/model/settings.h"

/* Values that are dealt to the devices by head, and values that each device holds whole. */
struct cache_width {
    uint64_t heads;
    double per_head, shared;
};

/* States are F32; the rest is in the model's dtype. */
struct layer_cache {
    struct cache_width per_token, per_window_token, per_sequence, state;
};

enum layer_type { LAYER_FULL, LAYER_WINDOWED, LAYER_RECURRENT };

static double size_or(json_object *config, const char *key, double otherwise)
{
    return fmin(fmax(json_number(config, key, otherwise), 0), MAX_WIDTH);
}

/* NULL if the list is absent or too short. */
static json_object *entry_at(json_object *config, const char *list, size_t layer)
{
    return json_element(json_member(config, list), layer);
}

/* Of the layers of a config that lists no types, the last of each period is full. */
static uint64_t window_period(json_object *config)
{
    static const struct {
        const char *family, *key;
        double usual;
    } periods[] = { { "gemma[34]*", "sliding_window_pattern", 6 },
                    { "gemma2", "sliding_window_pattern", 2 },
                    { "gpt_oss", "sliding_window_pattern", 2 },
                    { "llama4*", "no_rope_layer_interval", 4 } };

    for (size_t i = 0; i < COUNT_OF(periods); i++)
        if (config_is_family(config, LIST(periods[i].family)))
            return (uint64_t)size_or(config, periods[i].key, periods[i].usual);
    return (uint64_t)size_or(config, "sliding_window_pattern", 0);
}

static enum layer_type type_of(json_object *config, size_t layer)
{
    const char *stated = json_text(entry_at(config, "layer_types", layer));
    json_object *has_rope = entry_at(config, "no_rope_layers", layer);
    uint64_t linear_period = (uint64_t)size_or(config, "full_attention_interval", 0);
    uint64_t period = window_period(config);

    if (stated && matches_any(stated, LIST("linear_attention", "mamba", "conv")))
        return LAYER_RECURRENT;
    if (stated)
        return matches_any(stated, LIST("sliding_attention", "chunked_attention")) ? LAYER_WINDOWED
                                                                                   : LAYER_FULL;
    if (has_rope && config_is_family(config, LIST("llama4*")))
        return json_object_get_boolean(has_rope) ? LAYER_WINDOWED : LAYER_FULL;
    if (linear_period && (layer + 1) % linear_period)
        return LAYER_RECURRENT;
    return period && (layer + 1) % period ? LAYER_WINDOWED : LAYER_FULL;
}

/* GLM-5.2's layers may use the choice of the indexer before them. A config says which in one of
 * three ways. */
static bool shares_indexer(json_object *config, size_t layer)
{
    const char *stated = json_text(entry_at(config, "indexer_types", layer));
    const char *pattern = json_string(config, "index_topk_pattern");
    double since = (double)layer + 1 - size_or(config, "index_skip_topk_offset", 2);

    if (stated)
        return text_is(stated, "shared");
    if (pattern)
        return layer < strlen(pattern) && pattern[layer] == 'S';
    return since > 0 && fmod(since, fmax(size_or(config, "index_topk_freq", 1), 1)) > 0;
}

/* An indexer caches a key of its own. GLM-5.3's has one for each pool of tokens, and keeps the keys
 * and gates of the last pool. */
static void add_indexer(struct layer_cache *cache, json_object *config, size_t layer)
{
    double width = shares_indexer(config, layer) ? 0 : size_or(config, "index_head_dim", 0);
    double pool = size_or(config, "index_kpool", 0);

    cache->per_token.shared += width / fmax(pool, 1);
    cache->per_sequence.shared += 2 * pool * width;
}

static bool has_pooled_layers(json_object *config)
{
    return json_member(config, "compress_ratios") || json_member(config, "compress_rates");
}

/* DeepSeek-V4: one head is both key and value. A layer keeps a window of it, and one entry pooled
 * from each `ratio` tokens. Pools of 4 have an indexer, and overlap: two of twice the width are
 * open. An open pool holds a value and a score for each token and channel. */
static struct layer_cache pooled_layer(json_object *config, size_t layer)
{
    const char *type = json_text(entry_at(config, "layer_types", layer));
    json_object *listed = entry_at(config, "compress_ratios", layer);
    double ratio = listed ? fmin(json_object_get_double(listed), MAX_WIDTH)
                          : size_or(json_member(config, "compress_rates"), type, 0);
    bool is_indexed = type ? text_is(type, "compressed_sparse_attention") : ratio == 4;
    double width = size_or(config, "head_dim", 0), overlap = is_indexed ? 2 : 1;
    struct layer_cache cache = { .per_window_token.shared = width };

    if (ratio < 1)
        return cache;
    width += is_indexed ? size_or(config, "index_head_dim", 0) : 0;
    cache.per_token.shared = width / ratio;
    cache.state.shared = overlap * ratio * 2 * overlap * width;
    return cache;
}

/* Gated DeltaNet and KDA keep a matrix for each value head, and the last inputs of the convolution
 * over queries, keys and values. KDA's heads are all alike. */
static struct layer_cache recurrent_layer(json_object *config)
{
    json_object *kda = json_member(config, "linear_attn_config");
    double kda_heads = size_or(kda, "num_heads", size_or(config, "linear_num_heads", 0));
    double kda_width = size_or(kda, "head_dim", size_or(config, "linear_head_dim", 0));
    double key_heads = size_or(config, "linear_num_key_heads", kda_heads);
    double key_width = size_or(config, "linear_key_head_dim", kda_width);
    double heads = fmax(size_or(config, "linear_num_value_heads", kda_heads), 1);
    double width = size_or(config, "linear_value_head_dim", kda_width);
    double kernel =
        size_or(kda, "short_conv_kernel_size", size_or(config, "linear_conv_kernel_dim", 4));
    double channels = 2 * key_heads * key_width + heads * width;

    return (struct layer_cache){
        .per_sequence = { (uint64_t)heads, fmax(kernel - 1, 0) * channels / heads, 0 },
        .state = { (uint64_t)heads, key_width * width, 0 },
    };
}

/* A token's keys and values in a layer with a window, and in one without. */
struct head_widths {
    struct cache_width windowed, full;
};

static struct layer_cache layer_cache_of(const struct kv_cache *model, json_object *config,
                                         size_t layer, struct head_widths widths)
{
    enum layer_type type = type_of(config, layer);

    /* The last layers of a small Gemma read the cache of earlier ones. */
    if ((double)(model->layer_count - layer) <= size_or(config, "num_kv_shared_layers", 0))
        return (struct layer_cache){ 0 };
    if (has_pooled_layers(config))
        return pooled_layer(config, layer);
    if (type == LAYER_RECURRENT)
        return recurrent_layer(config);
    if (type == LAYER_WINDOWED && model->window)
        return (struct layer_cache){ .per_window_token = widths.windowed };

    struct layer_cache cache = { .per_token = widths.full };
    add_indexer(&cache, config, layer);
    return cache;
}

/* MiniMax lists a 0 for a layer with linear attention. */
static bool lists_zero(json_object *list)
{
    for (size_t i = 0; i < json_length(list); i++)
        if (!json_object_get_boolean(json_element(list, i)))
            return true;
    return false;
}

static const char *unread_key(json_object *config)
{
    const char *const *keys = LIST("hybrid_override_pattern", "hybrid_layer_pattern",
                                   "layers_block_type", "attn_layer_period");

    if (lists_zero(json_member(config, "attn_type_list")))
        return "attn_type_list";
    if (json_member(config, "linear_attn_config") && !json_member(config, "layer_types"))
        return "linear_attn_config";
    while (*keys && !json_object_get_boolean(json_member(config, *keys)) &&
           !json_length(json_member(config, *keys)) && !json_members(json_member(config, *keys)))
        keys++;
    return *keys;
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

static uint64_t read_any(const struct settings *settings, const char *const *spellings,
                         uint64_t otherwise)
{
    return read_size(settings, first_key(settings, spellings), otherwise, MAX_WIDTH);
}

/* Returns a token's keys and values in a usual layer. `known` has what a family's config may leave
 * out, or zeros. */
static struct cache_width read_heads(struct kv_cache *cache, const struct architecture *known,
                                     const struct settings *settings)
{
    json_object *config = settings->config;
    uint64_t hidden = read_any(settings, LIST("hidden_size", "n_embd", "d_model"), known->hidden);

    cache->heads =
        read_any(settings, LIST("num_attention_heads", "n_head", "n_heads"), known->heads);
    cache->kv_heads = read_any(
        settings, LIST("num_key_value_heads", "multi_query_group_num", "num_attention_groups"),
        known->kv_heads ? known->kv_heads : cache->heads);
    /* Every head reads MLA's latent, so each device has all of it. */
    if (json_member(config, "kv_lora_rank"))
        return (struct cache_width){ .shared = (double)read_any(settings, LIST("kv_lora_rank"), 0) +
                                               size_or(config, "qk_rope_head_dim", 0) };
    uint64_t width =
        read_any(settings, LIST("head_dim"),
                 known->head_width ? known->head_width : MAX(hidden / cache->heads, 1));
    return (struct cache_width){ cache->kv_heads, 2 * (double)width, 0 };
}

/* Gemma 4's full layers have heads of their own, and so have those of its unknown relatives. */
static struct cache_width full_layer_width(json_object *config, const struct architecture *known,
                                           struct cache_width usual)
{
    double width = size_or(config, "global_head_dim", usual.per_head / 2);
    double heads = size_or(config, "num_global_key_value_heads", (double)usual.heads);

    if (known->full_head_width)
        return (struct cache_width){ known->full_kv_heads, 2 * (double)known->full_head_width, 0 };
    return (struct cache_width){ (uint64_t)heads, 2 * width, usual.shared };
}

int kv_cache_read(struct kv_cache *cache, const struct checkpoint *checkpoint, struct arena *arena,
                  struct error *err)
{
    json_object *config = config_of_text_model(checkpoint->config);
    struct settings settings = { config, checkpoint->folder, err, NULL };
    const char *depth_key =
        first_key(&settings, LIST("num_hidden_layers", "num_layers", "n_layer", "n_layers"));
    struct architecture known;
    struct error unknown = { 0 };

    if (architecture_read_shapes(&known, checkpoint, &unknown))
        known = (struct architecture){ 0 };
    *cache = (struct kv_cache){
        .layer_count = read_size(&settings, depth_key, known.depth, MAX_DEPTH),
        .longest = context_limit(config),
        .window =
            (uint64_t)size_or(config, "sliding_window", size_or(config, "attention_chunk_size", 0)),
        .unread_key = unread_key(config),
    };

    struct cache_width usual = read_heads(cache, &known, &settings);
    struct head_widths widths = { usual, full_layer_width(config, &known, usual) };
    cache->layers = arena_allocate(arena, cache->layer_count, sizeof *cache->layers);
    for (size_t i = 0; i < cache->layer_count; i++)
        cache->layers[i] = layer_cache_of(cache, config, i, widths);
    /* If no layer's cache grows, count that of one, so that a context has a cost. */
    if (!kv_cache_bytes(cache, 1, DTYPE_BF16, false).per_token)
        cache->layers[0].per_token = usual;
    return has_error(err) ? -1 : 0;
}

static double values_on_one(struct cache_width width, unsigned devices)
{
    return width.shared + (double)divide_up(width.heads, devices) * width.per_head;
}

/* The bound keeps sums and products of absurd sizes from wrapping round. */
static uint64_t bytes_of(double values, enum dtype dtype)
{
    return (uint64_t)fmin(ceil(values * (double)dtype_bytes(dtype)), 0x1p42);
}

struct cache_bytes kv_cache_bytes(const struct kv_cache *cache, unsigned tensor_parallel_size,
                                  enum dtype dtype, bool is_8_bit)
{
    enum dtype of_tokens = is_8_bit ? DTYPE_I8 : dtype;
    double per_token = 0, per_window_token = 0, per_sequence = 0, state = 0;

    for (size_t i = 0; i < cache->layer_count; i++) {
        const struct layer_cache *layer = &cache->layers[i];
        per_token += values_on_one(layer->per_token, tensor_parallel_size);
        per_window_token += values_on_one(layer->per_window_token, tensor_parallel_size);
        per_sequence += values_on_one(layer->per_sequence, tensor_parallel_size);
        state += values_on_one(layer->state, tensor_parallel_size);
    }
    return (struct cache_bytes){ bytes_of(per_token, of_tokens),
                                 bytes_of(per_window_token, of_tokens),
                                 bytes_of(per_sequence, dtype) + bytes_of(state, DTYPE_F32) };
}

uint64_t kv_cache_tokens(const struct kv_cache *cache, struct cache_bytes bytes, uint64_t room)
{
    if (room <= bytes.per_sequence)
        return 0;
    room -= bytes.per_sequence;

    uint64_t within_window = room / (bytes.per_token + bytes.per_window_token);
    if (within_window <= cache->window)
        return within_window;
    return (room - cache->window * bytes.per_window_token) / bytes.per_token;
}
