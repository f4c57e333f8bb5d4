#include "src/model/families.h"

#include "base/text.h"

static const struct block_kind *const block_kinds[] = { &attention_block, &latent_attention_block,
                                                        &mlp_block, &mixture_block, NULL };

/* A Mistral with layer_types is a Ministral to transformers, and slides only where they say. */
static const struct windowing mistral_window = { .has_layer_types = true, .usual_size = 4096 };
static const struct windowing mixtral_window = { .layers = WINDOW_ALL };
static const struct windowing qwen_window = { WINDOW_FROM_LIMIT, .has_switch = true,
                                              .has_layer_types = true, .usual_size = 4096 };
static const struct windowing qwen2_moe_window = { WINDOW_EVEN_BELOW_LIMIT, .has_switch = true,
                                                   .has_layer_types = true, .usual_size = 4096 };
static const struct windowing qwen3_moe_window = { .has_switch = true, .usual_size = 4096 };

#define QWEN_KEYS                                                                  \
    .expert_width = "moe_intermediate_size", .sparse_step = "decoder_sparse_step", \
    .dense_layers = "mlp_only_layers"
#define DEEPSEEK_KEYS                                                                 \
    .expert_width = "moe_intermediate_size", .routed_scale = "routed_scaling_factor", \
    .shared_count = "n_shared_experts", .first_sparse = "first_k_dense_replace"

static const struct mixture mixtral_mixture = {
    .keys = { .expert_width = "intermediate_size" },
    .routing = { .normalizes = true, .least_sum = 1e-20f },
};
static const struct mixture qwen2_mixture = {
    .keys = { QWEN_KEYS, .gated_shared_width = "shared_expert_intermediate_size" },
    .routing = { .least_sum = 1e-20f },
    .has_normalize_flag = true,
};
static const struct mixture qwen3_mixture = {
    .keys = { QWEN_KEYS },
    .routing = { .least_sum = 1e-20f },
    .has_normalize_flag = true,
};
static const struct mixture deepseek_v2_mixture = {
    .keys = { DEEPSEEK_KEYS },
    .routing = { .group_score = GROUPS_BY_BEST }, /* transformers ignores its norm_topk_prob */
};
static const struct mixture deepseek_v3_mixture = {
    .keys = { DEEPSEEK_KEYS },
    .routing = { .is_sigmoid = true,
                 .group_score = GROUPS_BY_BEST_TWO,
                 .normalizes = true,
                 .least_sum = 1e-20f },
    .has_normalize_flag = true,
    .has_router_bias = true,
};
static const struct mixture ernie_mixture = {
    .keys = { .expert_width = "moe_intermediate_size",
              .least_sum = "moe_norm_min",
              .shared_count = "moe_num_shared_experts",
              .first_sparse = "moe_layer_start_index",
              .last_sparse = "moe_layer_end_index",
              .sparse_step = "moe_layer_interval" },
    .routing = { .normalizes = true, .least_sum = 1e-12f },
    .has_router_bias = true,
    .has_f32_router = true,
};

const struct family families[] = {
    { "llama", .attention = &attention_block },
    { "mistral", &attention_block, .windowing = &mistral_window },
    { "mixtral", &attention_block, &mixtral_mixture, &mixtral_window,
      .renames = { { "mlp", "block_sparse_moe" },
                   { "gate_proj", "w1" },
                   { "up_proj", "w3" },
                   { "down_proj", "w2" } },
      .theta = 1e6, .epsilon = 1e-5, .was_only_rounded = true },
    { "qwen2", &attention_block, .windowing = &qwen_window, .has_qkv_biases = true,
      .lacks_output_bias = true },
    { "qwen2_moe", &attention_block, &qwen2_mixture, &qwen2_moe_window,
      .renames = { { "shared_experts", "shared_expert" } }, .has_qkv_biases = true,
      .lacks_output_bias = true, .was_only_rounded = true },
    { "qwen3", &attention_block, .windowing = &qwen_window, .head_width = 128,
      .has_head_norms = true },
    { "qwen3_moe", &attention_block, &qwen3_mixture, &qwen3_moe_window, .has_head_norms = true },
    { "deepseek_v2", &latent_attention_block, &deepseek_v2_mixture, .is_interleaved = true },
    { "deepseek_v3", &latent_attention_block, &deepseek_v3_mixture, .is_interleaved = true },
    { "kimi_k2", &latent_attention_block, &deepseek_v3_mixture, .is_interleaved = true },
    { "ernie4_5_moe", &attention_block, &ernie_mixture, .theta = 500000, .is_interleaved = true,
      .has_dense_mtp = true },
    { "glm4_moe", &attention_block, &deepseek_v3_mixture, .rotary_share = 0.5,
      .may_have_head_norms = true, .lacks_output_bias = true },
    { 0 },
};

const struct family *family_named(const char *model_type)
{
    for (const struct family *family = families; family->model_type; family++)
        if (text_is(model_type, family->model_type))
            return family;
    return NULL;
}

const char *own_name(const struct rename *renames, const char *usual)
{
    for (size_t i = 0; i < MAX_RENAMES; i++)
        if (text_is(renames[i].usual, usual))
            return renames[i].own;
    return usual;
}

static const char *usual_name(const char *own)
{
    for (const struct family *family = families; family->model_type; family++)
        for (size_t i = 0; i < MAX_RENAMES; i++)
            if (text_is(family->renames[i].own, own))
                return family->renames[i].usual;
    return own;
}

const struct block_part *linear_part_named(const char *leaf)
{
    const char *name = usual_name(leaf);

    for (const struct block_kind *const *kind = block_kinds; *kind; kind++)
        for (size_t i = 0; i < (*kind)->part_count; i++) {
            const struct block_part *part = &(*kind)->parts[i];
            if (part->type == PART_LINEAR && text_is(part->name, name))
                return part;
        }
    return NULL;
}
