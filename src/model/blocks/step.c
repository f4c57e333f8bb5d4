/* Step 3.5's blocks, which are not run. Attention has a gate for each head, and more heads in the
 * layers that have a window. The mixture has names of its own. */
#include "src/model/architecture.h"

enum { HIDDEN, QUERIES, KEYS, GATES, HEAD, EXPERTS, BIASED_EXPERTS };

// clang-format off
static const struct block_part attention_parts[] = {
    { "q_proj", .rows = QUERIES, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "k_proj", .rows = KEYS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "v_proj", .rows = KEYS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "g_proj", .rows = GATES, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "o_proj", .rows = HIDDEN, .cols = QUERIES, .reads = FLOAT_INPUT },
    { "q_norm", PART_NORM, .rows = HEAD },
    { "k_norm", PART_NORM, .rows = HEAD },
};

static const struct block_part mixture_parts[] = {
    { "gate", .rows = EXPERTS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "router_bias", PART_VECTOR, .rows = BIASED_EXPERTS },
};
// clang-format on

/* transformers saves the released config's settings under other keys. */
static void read_heads(struct architecture *out, const struct settings *settings)
{
    struct settings local = *settings;
    const char *kv_key = first_key(settings, LIST("num_attention_groups", "num_key_value_heads"));

    local.config = json_member(settings->config, "attention_other_setting");
    out->kv_heads = read_size(settings, kv_key, 0, MAX_WIDTH);
    out->head_width = read_size(settings, "head_dim", 0, MAX_WIDTH);
    out->local_heads =
        read_size(settings, "num_sliding_attention_heads",
                  read_size(&local, "num_attention_heads", out->heads, MAX_WIDTH), MAX_WIDTH);
}

static struct block_sizes measure_with(const struct architecture *sizes, uint64_t heads)
{
    return (struct block_sizes){ .of = { [HIDDEN] = sizes->hidden,
                                         [QUERIES] = heads * sizes->head_width,
                                         [KEYS] = sizes->kv_heads * sizes->head_width,
                                         [GATES] = heads,
                                         [HEAD] = sizes->head_width } };
}

static struct block_sizes measure_full(const struct architecture *sizes)
{
    return measure_with(sizes, sizes->heads);
}

static struct block_sizes measure_local(const struct architecture *sizes)
{
    return measure_with(sizes, sizes->local_heads);
}

static const struct block_kind *kind_for_layer(const struct architecture *sizes, size_t layer)
{
    static const struct block_kind local = { attention_parts, COUNT_OF(attention_parts),
                                             .measure = measure_local };

    return is_local_layer(sizes, layer) ? &local : &step_attention_block;
}

const struct block_kind step_attention_block = { attention_parts, COUNT_OF(attention_parts),
                                                 .for_layer = kind_for_layer, .read = read_heads,
                                                 .measure = measure_full };

static void read_mixture(struct architecture *out, const struct settings *settings)
{
    mixture_block.read(out, settings);
    out->has_router_bias = read_flag(settings, settings->config, "use_moe_router_bias", true);
    out->shared_width = read_size(
        settings, first_key(settings, LIST("share_expert_dim", "share_expert_dims")), 0, MAX_WIDTH);
    if (!out->sparse_layers)
        out->first_sparse = 3;
}

static struct block_sizes measure_mixture(const struct architecture *sizes)
{
    uint64_t experts = sizes->routing.experts;

    return (
        struct block_sizes){ .of = { [HIDDEN] = sizes->hidden,
                                     [EXPERTS] = experts,
                                     [BIASED_EXPERTS] = sizes->has_router_bias ? experts : 0 } };
}

const struct block_kind step_mixture_block = { mixture_parts,        COUNT_OF(mixture_parts),
                                               .name = "moe",        .has_experts = true,
                                               .read = read_mixture, .measure = measure_mixture };
