#include "src/plan/footprint.h"

#include <string.h>

#include "src/model/settings.h"
#include "src/policy/raises.h"

/* 0 if the config has none of the keys. */
static uint64_t count_under(json_object *config, const char *const *keys)
{
    const char *key = first_key(&(struct settings){ .config = config }, keys);

    return (uint64_t)MAX(json_integer(config, key, 0), 0);
}

int deployment_read(struct deployment *deployment, const struct checkpoint *checkpoint,
                    struct arena *arena, struct error *err)
{
    deployment->config = config_of_text_model(checkpoint->config);
    deployment->experts = MIN(config_experts(checkpoint->config), MAX_EXPERTS);
    return kv_cache_read(&deployment->cache, checkpoint, arena, err);
}

uint64_t allowance_bytes(const struct deployment *deployment)
{
    unsigned unused_percent = 100 - server_of(&deployment->target)->memory_percent;

    return deployment->device_bytes / 100 * unused_percent + RUNTIME_GIB * GIB;
}

/* ---- What must divide ---- */

static struct uneven uneven_in_rank(const struct deployment *deployment, unsigned devices)
{
    enum { VOCABULARY_PADDING = 64 };
    json_object *config = deployment->config;
    json_object *kda = json_member(config, "linear_attn_config");
    json_object *windowed = json_member(config, "attention_other_setting");
    const struct {
        const char *what;
        uint64_t count;
        bool may_be_copied; /* to several devices each */
    } parts[] = {
        { "heads", deployment->cache.heads, false },
        { "heads", count_under(windowed, LIST("num_attention_heads")), false },
        { "key heads", deployment->cache.kv_heads, true },
        { "key heads", count_under(config, LIST("num_global_key_value_heads")), true },
        { "linear-attention heads",
          count_under(config, LIST("linear_num_key_heads", "linear_num_heads")), false },
        { "linear-attention heads", count_under(kda, LIST("num_heads")), false },
        { "groups of heads", count_under(config, LIST("o_groups")), false },
        { "channels of an MLP", count_under(config, LIST("intermediate_size")), false },
        { "rows of the padded vocabulary",
          round_up(count_under(config, LIST("vocab_size")), VOCABULARY_PADDING), false },
    };

    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (parts[i].count % devices && !(parts[i].may_be_copied && devices % parts[i].count == 0))
            return (struct uneven){ parts[i].what, parts[i].count, devices };
    return (struct uneven){ 0 };
}

/* Without expert parallelism each expert is cut into one part for every device, whatever its
 * data-parallel rank. */
static struct uneven uneven_experts(const struct deployment *deployment,
                                    struct parallelism parallelism)
{
    unsigned devices = devices_of(parallelism);
    uint64_t width =
        count_under(deployment->config, LIST("moe_intermediate_size", "intermediate_size"));
    bool are_dealt = server_of(&deployment->target)->deals_experts_unevenly
                         ? deployment->experts >= devices
                         : deployment->experts % devices == 0;

    if (parallelism.has_expert_parallel && !are_dealt)
        return (struct uneven){ "experts", deployment->experts, devices };
    if (!parallelism.has_expert_parallel && width % devices)
        return (struct uneven){ "channels of an expert", width, devices };
    return (struct uneven){ 0 };
}

struct uneven uneven_part(const struct deployment *deployment, struct parallelism parallelism)
{
    struct uneven uneven = uneven_in_rank(deployment, parallelism.tensor);

    return uneven.what || !deployment->experts ? uneven : uneven_experts(deployment, parallelism);
}

/* ---- The weights, and the room that they leave ---- */

static uint64_t *share_for(struct footprint *footprint, const struct piece *piece)
{
    enum split split = split_of(module_of(piece->name).text);
    bool is_weight = piece->shape.rank > 1 && piece->shape.dims[piece->shape.rank - 1] > 1;
    /* With the columns shared out, each device needs the scale and bias of every row. */
    bool is_split = split == SPLIT_ROWS || (split == SPLIT_COLUMNS && is_weight);

    if (stacks_experts(piece->name, piece->shape))
        return &footprint->experts;
    if (experts_prefix(piece->name))
        return is_split ? &footprint->experts : &footprint->expert_vectors;
    if (split == SPLIT_KEY_HEADS)
        return &footprint->by_kv_head;
    if (!is_split)
        return &footprint->copied;
    return strstr(piece->name, ".shared_expert") ? &footprint->shared_experts : &footprint->split;
}

static uint64_t greatest_common_divisor(uint64_t a, uint64_t b)
{
    while (b) {
        uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static void note_row_parts(struct footprint *footprint, const struct piece *piece)
{
    uint64_t *parts =
        experts_prefix(piece->name) ? &footprint->expert_row_parts : &footprint->row_parts;

    if (split_of(module_of(piece->name).text) == SPLIT_COLUMNS)
        *parts = greatest_common_divisor(*parts, piece->shape.dims[1]);
}

struct footprint footprint_of(const struct plan *plan)
{
    struct footprint footprint = { .dtype = plan->dtype,
                                   .has_8_bit_cache = plan->options->cache_code != CODE_FLOAT };

    for (const struct planned_file *file = plan->files.items;
         file < plan->files.items + plan->shard_count; file++)
        for (const struct piece *piece = file->pieces + 1; piece < file->pieces + file->piece_count;
             piece++) {
            *share_for(&footprint, piece) += piece->size;
            if (piece->recipe == RECIPE_GROUP_SCALES || piece->recipe == RECIPE_SCALE_BIASES)
                note_row_parts(&footprint, piece);
        }
    return footprint;
}

bool can_cut_rows(struct footprint footprint, struct parallelism parallelism)
{
    return footprint.row_parts % parallelism.tensor == 0 &&
           (parallelism.has_expert_parallel ||
            footprint.expert_row_parts % devices_of(parallelism) == 0);
}

static uint64_t expert_bytes(const struct deployment *deployment, struct footprint footprint,
                             struct parallelism parallelism)
{
    unsigned devices = devices_of(parallelism);

    if (!parallelism.has_expert_parallel)
        return divide_up(footprint.experts, devices) + footprint.expert_vectors;
    return divide_up(footprint.experts + footprint.expert_vectors, deployment->experts) *
           divide_up(deployment->experts, devices);
}

static uint64_t weight_bytes(const struct deployment *deployment, struct footprint footprint,
                             struct parallelism parallelism)
{
    bool are_copied = server_of(&deployment->target)->copies_shared_experts &&
                      parallelism.has_expert_parallel && parallelism.data > 1;

    return footprint.copied + divide_up(footprint.split, parallelism.tensor) +
           divide_up(footprint.by_kv_head, MIN(parallelism.tensor, deployment->cache.kv_heads)) +
           divide_up(footprint.shared_experts, are_copied ? 1 : parallelism.tensor) +
           expert_bytes(deployment, footprint, parallelism);
}

struct device_load load_of(const struct deployment *deployment, struct footprint footprint,
                           struct parallelism parallelism)
{
    const struct kv_cache *cache = &deployment->cache;
    struct cache_bytes bytes =
        kv_cache_bytes(cache, parallelism.tensor, footprint.dtype, footprint.has_8_bit_cache);
    uint64_t weights = weight_bytes(deployment, footprint, parallelism);
    uint64_t taken = allowance_bytes(deployment) + weights;
    uint64_t room = taken < deployment->device_bytes ? deployment->device_bytes - taken : 0;

    if (server_halves_cache(&deployment->target))
        room /= 2;
    return (struct device_load){ weights, bytes.per_token,
                                 bytes.per_sequence + cache->window * bytes.per_window_token,
                                 kv_cache_tokens(cache, bytes, room) };
}

/* ---- Searches ---- */

/* 0 for a split that the server refuses. */
static uint64_t room_in_tokens(const struct deployment *deployment, struct footprint footprint,
                               struct parallelism parallelism)
{
    if (uneven_part(deployment, parallelism).what || !can_cut_rows(footprint, parallelism))
        return 0;
    return load_of(deployment, footprint, parallelism).cache_tokens;
}

/* What the linears would add if all were raised to float. */
static struct footprint most_growth(const struct plan *plan)
{
    struct footprint growth = { 0 };

    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct linear *linear = plan->linears[i].linear;
        struct module_name name = weight_name_of(linear->name);
        uint64_t dims[] = { linear->rows, linear->cols };
        if (may_raise(plan->policy, i))
            *share_for(&growth, &(struct piece){ .name = name.text,
                                                 .shape = { .rank = 2, .dims = dims } }) +=
                linear_bytes(linear, NULL) -
                MIN(linear_bytes(linear, plan->linears[i].scheme), linear_bytes(linear, NULL));
    }
    return growth;
}

/* The worst case: the bytes go first to the linears that the fewest devices share. */
static struct footprint grown_by(struct footprint footprint, struct footprint most, uint64_t bytes)
{
    const struct {
        uint64_t *share, most;
    } shares[] = { { &footprint.copied, most.copied },
                   { &footprint.shared_experts, most.shared_experts },
                   { &footprint.by_kv_head, most.by_kv_head },
                   { &footprint.split, most.split },
                   { &footprint.experts, most.experts } };

    for (size_t i = 0; i < COUNT_OF(shares); i++) {
        *shares[i].share += MIN(bytes, shares[i].most);
        bytes -= MIN(bytes, shares[i].most);
    }
    return footprint;
}

uint64_t largest_size(const struct deployment *deployment, const struct plan *plan,
                      struct parallelism parallelism, uint64_t context)
{
    struct footprint footprint = footprint_of(plan), most = most_growth(plan);
    uint64_t low = 0,
             high = most.copied + most.shared_experts + most.by_kv_head + most.split + most.experts;

    while (low < high) {
        uint64_t middle = high - (high - low) / 2;
        if (room_in_tokens(deployment, grown_by(footprint, most, middle), parallelism) >= context)
            low = middle;
        else
            high = middle - 1;
    }
    return low ? plan_shard_bytes(plan) + low : 0;
}

unsigned least_devices(const struct deployment *deployment, struct footprint footprint,
                       struct parallelism parallelism, uint64_t context)
{
    for (parallelism.tensor = 1; devices_of(parallelism) <= MOST_DEVICES; parallelism.tensor++)
        if (room_in_tokens(deployment, footprint, parallelism) >= context)
            return devices_of(parallelism);
    return 0;
}

/* Only numbers that divide the experts are tried: every server takes those. */
struct parallelism roomiest_parallelism(const struct deployment *deployment,
                                        struct footprint footprint, unsigned least, unsigned most,
                                        uint64_t context)
{
    struct parallelism best = { 0 };
    uint64_t best_tokens = 0;

    if (!deployment->experts || server_lacks_data_parallel(&deployment->target))
        return best;
    for (unsigned devices = least; devices <= most && !best_tokens; devices++)
        for (unsigned ranks = 2; ranks <= devices && deployment->experts % devices == 0; ranks++) {
            struct parallelism split = { devices / ranks, ranks, true };
            uint64_t tokens = devices % ranks ? 0 : room_in_tokens(deployment, footprint, split);
            if (tokens >= context && tokens * ranks > best_tokens) {
                best = split;
                best_tokens = tokens * ranks;
            }
        }
    return best;
}
