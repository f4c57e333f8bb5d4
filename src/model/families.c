#include "src/model/families.h"

#include "base/text.h"
#include "formats/config.h"
#include "src/model/towers.h"

static const struct block_kind *const block_kinds[] = { &attention_block, &latent_attention_block,
                                                        &mlp_block, &mixture_block, NULL };

/* A Mistral with layer_types is a Ministral to transformers, and slides only where they say. */
static const struct windowing mistral_window = { .has_layer_types = true, .usual_size = 4096 };
static const struct windowing mixtral_window = { .layers = LOCAL_ALL };
static const struct windowing qwen_window = { LOCAL_FROM_LIMIT, .has_switch = true,
                                              .has_layer_types = true, .usual_size = 4096 };
static const struct windowing qwen2_moe_window = { LOCAL_EVEN_BELOW_LIMIT, .has_switch = true,
                                                   .has_layer_types = true, .usual_size = 4096 };
static const struct windowing qwen3_moe_window = { .has_switch = true, .usual_size = 4096 };
static const struct windowing qwen3_next_layers = { LOCAL_PERIODIC, .has_layer_types = true,
                                                    .period_key = "full_attention_interval",
                                                    .usual_period = 4, .is_linear = true };
static const struct windowing gpt_oss_window = { LOCAL_PERIODIC, .has_layer_types = true,
                                                 .usual_size = 128, .usual_period = 2 };
static const struct windowing gemma3_window = {
    LOCAL_PERIODIC,     .has_layer_types = true,
    .usual_size = 4096, .period_key = "sliding_window_pattern",
    .usual_period = 6,  .has_own_rope = true
};
static const struct windowing gemma4_window = { LOCAL_PERIODIC,       .has_layer_types = true,
                                                .usual_size = 512,    .usual_period = 6,
                                                .has_own_rope = true, .ends_full = true };

static const struct windowing deepseek_v4_window = { .usual_size = 128, .has_own_rope = true };

static const struct windowing step_window = { LOCAL_PERIODIC, .has_layer_types = true,
                                              .usual_period = 1 };
static const struct windowing glm5_next_layers = { LOCAL_PERIODIC, .has_layer_types = true,
                                                   .usual_period = 4, .is_linear = true };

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
static const struct mixture deepseek_v4_mixture = {
    .keys = { .expert_width = "moe_intermediate_size",
              .routed_scale = "routed_scaling_factor",
              .shared_count = "n_shared_experts" },
    .routing = { .normalizes = true, .least_sum = 1e-20f, .is_root_softplus = true },
    .has_normalize_flag = true,
    .block = &hashed_mixture_block,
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
};
static const struct mixture qwen3_vl_mixture = {
    .keys = { QWEN_KEYS },
    .routing = { .normalizes = true, .least_sum = 1e-20f },
};
static const struct mixture qwen3_5_mixture = {
    .keys = { .expert_width = "moe_intermediate_size",
              .gated_shared_width = "shared_expert_intermediate_size" },
    .routing = { .normalizes = true, .least_sum = 1e-20f },
};
static const struct mixture glm5_mixture = {
    .keys = { DEEPSEEK_KEYS, .layer_types = "mlp_layer_types" },
    .routing = { .is_sigmoid = true,
                 .group_score = GROUPS_BY_BEST_TWO,
                 .normalizes = true,
                 .least_sum = 1e-20f },
    .has_normalize_flag = true,
    .has_router_bias = true,
};
static const struct mixture minimax_mixture = {
    .keys = { .expert_width = "intermediate_size" },
    .routing = { .is_sigmoid = true, .normalizes = true, .least_sum = 1e-20f },
    .has_router_bias = true,
};
static const struct mixture gpt_oss_mixture = {
    .keys = { .expert_width = "intermediate_size" },
    .routing = { .normalizes = true, .least_sum = 1e-20f },
    .has_biases = true,
};
static const struct mixture gemma4_mixture = {
    .keys = { .expert_width = "moe_intermediate_size", .is_enabled = "enable_moe_block" },
    .routing = { .normalizes = true, .least_sum = 1e-20f },
    .block = &parallel_mixture_block,
};
static const struct mixture llama4_mixture = {
    .keys = { .expert_width = "intermediate_size",
              .shared_count = "n_shared_experts",
              .sparse_step = "interleave_moe_layer_step",
              .sparse_layers = "moe_layers" },
};
static const struct mixture step_mixture = {
    .keys = { .expert_width = "moe_intermediate_size",
              .sparse_layers = "moe_layers_enum",
              .layer_types = "mlp_layer_types" },
    .has_shared_in_layer = true,
    .block = &step_mixture_block,
};

#define USUAL(...) ((const struct usual_value[]){ __VA_ARGS__, { 0 } })

#define MIXTRAL_NAMES                                                          \
    { "mlp", "block_sparse_moe" }, { "gate_proj", "w1" }, { "up_proj", "w3" }, \
    {                                                                          \
        "down_proj", "w2"                                                      \
    }

#define QWEN3_NEXT_TRAITS                                                                  \
    .windowing = &qwen3_next_layers, .renames = { { "shared_experts", "shared_expert" } }, \
    .head_width = 256, .rotary_share = 0.25, .qk_norms = QK_NORMS_BY_HEAD,                 \
    .has_output_gate = true, .norm_offset = 1, .was_only_rounded = true

#define QWEN3_5_IN_F32 LIST("*.A_log", "*.linear_attn.norm.weight")

#define GEMMA_TRAITS                                                                      \
    .head_width = 256, .theta = 1e6, .qk_norms = QK_NORMS_BY_HEAD, .gating = GATING_GELU, \
    .has_output_norms = true, .scales_embedding = true, .caps_logits = true,              \
    .was_only_rounded = true

/* Where only one vendor has an 8-bit recipe, it serves for both formats. */
#define BOTH_VENDORS_SPARE(...) \
    .modelslim.floats = LIST(__VA_ARGS__), .compressor.floats = LIST(__VA_ARGS__)

const struct family families[] = {
    { "llama", .attention = &attention_block },
    { "mistral", &attention_block, .windowing = &mistral_window },
    { "mixtral", &attention_block, &mixtral_mixture, &mixtral_window, .renames = { MIXTRAL_NAMES },
      .theta = 1e6, .epsilon = 1e-5, .was_only_rounded = true },
    { "qwen2", &attention_block, .windowing = &qwen_window, .has_qkv_biases = true,
      .lacks_output_bias = true },
    { "qwen2_moe", &attention_block, &qwen2_mixture, &qwen2_moe_window,
      .renames = { { "shared_experts", "shared_expert" } }, .has_qkv_biases = true,
      .lacks_output_bias = true, .was_only_rounded = true },
    { "qwen3", &attention_block, .windowing = &qwen_window, .head_width = 128,
      .qk_norms = QK_NORMS_BY_HEAD },
    { "qwen3_moe", &attention_block, &qwen3_mixture, &qwen3_moe_window,
      .qk_norms = QK_NORMS_BY_HEAD },
    { "qwen3_vl_text", &attention_block, .head_width = 128, .theta = 500000,
      .qk_norms = QK_NORMS_BY_HEAD, .modelslim = { LIST("*.mlp.down_proj"), .is_static = true },
      .was_only_rounded = true },
    { "qwen3_vl_moe_text", &attention_block, &qwen3_vl_mixture, .theta = 500000,
      .release.stacks_experts = true, .qk_norms = QK_NORMS_BY_HEAD, .modelslim.is_static = true,
      .was_only_rounded = true },
    { "qwen3_next", &packed_delta_net_block, &qwen2_mixture,
      .usual = USUAL({ "norm_topk_prob", true }, { "num_nextn_predict_layers", 1 }),
      .release.mtp = MTP_QWEN,
      .modelslim.floats = LIST("*.linear_attn.out_proj", "*.self_attn.o_proj", "*.shared_expert.*"),
      .compressor.floats = LIST("*.linear_attn.*"), QWEN3_NEXT_TRAITS },
    { "qwen3_5_text", &delta_net_block, .release = { MTP_QWEN, .f32_tensors = QWEN3_5_IN_F32 },
      .modelslim.floats = LIST("*.linear_attn.*"), QWEN3_NEXT_TRAITS },
    { "qwen3_5_moe_text", &delta_net_block, &qwen3_5_mixture,
      .release = { MTP_QWEN, .stacks_experts = true, .f32_tensors = QWEN3_5_IN_F32 },
      .modelslim.floats =
          LIST("*.linear_attn.*", "*.self_attn.o_proj", "*.shared_expert.*", "mtp.*"),
      QWEN3_NEXT_TRAITS },
    { "deepseek_v2", &latent_attention_block, &deepseek_v2_mixture, .is_interleaved = true },
    { "deepseek_v3", &latent_attention_block, &deepseek_v3_mixture, .is_interleaved = true,
      .modelslim.is_static_with_w4a8 = true },
    { "deepseek_v32", &indexed_attention_block, &glm5_mixture,
      .usual = USUAL({ "first_k_dense_replace", 3 }), .is_interleaved = true,
      .release.f32_tensors = LIST("*norm.*"),
      .modelslim = { LIST("*.indexer.wq_b"), .is_static = true, .is_static_with_w4a8 = true },
      .was_only_rounded = true },
    { "deepseek_v4", &pooled_attention_block, &deepseek_v4_mixture, &deepseek_v4_window,
      .renames = { { "input_layernorm", "attn_norm" },
                   { "post_attention_layernorm", "ffn_norm" },
                   { "gate_proj", "w1" },
                   { "up_proj", "w3" },
                   { "down_proj", "w2" } },
      .usual = USUAL({ "swiglu_limit", 10 }, { "routed_scaling_factor", 1.5 },
                     { "n_shared_experts", 1 }),
      .is_interleaved = true, .gating = GATING_CLAMPED, .has_hyper_connections = true,
      .has_bare_names = true, .release = { MTP_DEEPSEEK_V4, .f32_tensors = LIST("*_fn", "*.ape") },
      .unimplemented = LIST("tie_word_embeddings"), .was_only_rounded = true },
    { "kimi_k2", &latent_attention_block, &deepseek_v3_mixture, .is_interleaved = true,
      .modelslim.is_static_with_w4a8 = true },
    { "ernie4_5_moe", &attention_block, &ernie_mixture, .theta = 500000, .is_interleaved = true,
      .release = { MTP_ERNIE, .f32_tensors = LIST("*.gate.weight") } },
    { "glm4_moe", &attention_block, &deepseek_v3_mixture, .rotary_share = 0.5,
      .qk_norms = QK_NORMS_IF_STATED, .lacks_output_bias = true },
    { "glm4_moe_lite", &latent_attention_block, &glm5_mixture,
      .usual = USUAL({ "first_k_dense_replace", 1 }), .epsilon = 1e-5, .is_interleaved = true,
      .was_only_rounded = true },
    { "glm_moe_dsa", &indexed_attention_block, &glm5_mixture,
      .usual = USUAL({ "first_k_dense_replace", 3 }), .epsilon = 1e-5, .is_interleaved = true,
      .release.mtp = MTP_GLM_5, .modelslim.is_static = true, .compressor.spares_dense_layers = true,
      .was_only_rounded = true },
    { "granitemoe", &attention_block, &mixtral_mixture,
      .renames = { { "mlp", "block_sparse_moe" },
                   { "gate", "router.layer" },
                   { "gate", "router" } },
      .score_scale = SCORES_BY_MULTIPLIER, .has_multipliers = true, .release.stacks_experts = true,
      .was_only_rounded = true },
    { "minimax_m2", &attention_block, &minimax_mixture,
      .renames = { MIXTRAL_NAMES, { "gate.e_score_correction_bias", "e_score_correction_bias" } },
      .head_width = 128, .rotary_share = 1, .theta = 5e6, .qk_norms = QK_NORMS_ACROSS_HEADS,
      .unimplemented = LIST("shared_intermediate_size"),
      .release.f32_tensors = LIST("*.gate.weight"), .was_only_rounded = true },
    { "gpt_oss", &attention_block, &gpt_oss_mixture, &gpt_oss_window,
      .renames = { { "gate", "router" } },
      .usual = USUAL({ "swiglu_limit", 7 }, { "swiglu_alpha", 1.702 }), .head_width = 64,
      .theta = 150000, .epsilon = 1e-5, .must_state_rope = true, .has_sinks = true,
      .has_qkv_biases = true, .gating = GATING_CLAMPED, .gate_offset = 1,
      .release.stacks_experts = true, .was_only_rounded = true },
    /* Gemma 3's configs leave out every size that is the default. */
    { "gemma3_text", &attention_block, .windowing = &gemma3_window,
      .usual =
          USUAL({ "vocab_size", 262208 }, { "hidden_size", 2304 }, { "intermediate_size", 9216 },
                { "num_hidden_layers", 26 }, { "num_attention_heads", 8 },
                { "num_key_value_heads", 4 }, { "query_pre_attn_scalar", 256 }),
      .score_scale = SCORES_BY_SCALAR, .norm_offset = 1,
      .unimplemented = LIST("attn_logit_softcapping", "use_bidirectional_attention"),
      GEMMA_TRAITS },
    { "gemma4_text", &two_width_attention_block, &gemma4_mixture, &gemma4_window,
      .usual = USUAL({ "hidden_size_per_layer_input", 256 }), .score_scale = SCORES_UNSCALED,
      .must_state_rope = true, .has_value_norm = true, .has_layer_scalar = true,
      .release.stacks_experts = true,
      .unimplemented = LIST("num_kv_shared_layers", "hidden_size_per_layer_input"), GEMMA_TRAITS },
    { "llama4_text", &attention_block, &llama4_mixture,
      .renames = { { "mlp", "feed_forward" },
                   { "gate", "router" },
                   { "shared_experts", "shared_expert" } },
      .usual = USUAL({ "n_shared_experts", 1 }), .head_width = 128,
      .mlp_width_key = "intermediate_size_mlp", .release.stacks_experts = true,
      BOTH_VENDORS_SPARE("*.self_attn.*"), .is_not_run = true },
    { "step3p5", &step_attention_block, &step_mixture, &step_window,
      .renames = { { "shared_experts", "share_expert" } },
      .release = { MTP_STEP, .stacks_experts = true },
      BOTH_VENDORS_SPARE("*.self_attn.*", "*.mlp.*", "*.share_expert.*"), .is_not_run = true },
    { "glm5_next_text", &kda_block, &glm5_mixture, &glm5_next_layers,
      .usual = USUAL({ "first_k_dense_replace", 3 }), .has_hyper_connections = true,
      .lacks_head_connection = true, .lacks_rope = true, .release.mtp = MTP_GLM_5,
      BOTH_VENDORS_SPARE("*.self_attn.b_proj", "*.self_attn.[fg]_[ab]_proj"), .is_not_run = true },
    { 0 },
};

#define QWEN_MERGERS LIST("*visual.merger.linear_fc2", "*visual.deepstack_merger_list.*.linear_fc2")
#define IDEFICS_CONNECTOR LIST("*connector.modality_projection.proj")

/* Gemma's residual stream is never rotated, so its projectors need no name. */
static const struct multimodal multimodals[] = {
    { "idefics3", NULL, "model.text_model.", &idefics_tower, .projectors = IDEFICS_CONNECTOR },
    { "smolvlm", NULL, "model.text_model.", &idefics_tower, .projectors = IDEFICS_CONNECTOR },
    { "qwen3_vl", "qwen3_vl_text", "model.language_model.", &qwen_tower,
      .projectors = QWEN_MERGERS },
    { "qwen3_vl_moe", "qwen3_vl_moe_text", "model.language_model.", &qwen_tower,
      .projectors = QWEN_MERGERS },
    { "qwen3_5", "qwen3_5_text", "model.language_model.", &qwen_tower, .projectors = QWEN_MERGERS },
    { "qwen3_5_moe", "qwen3_5_moe_text", "model.language_model.", &qwen_tower,
      .projectors = QWEN_MERGERS },
    { "kimi_k25", "kimi_k2", "language_model.model.", &kimi_tower,
      LIST("*mm_projector.proj.2", "*mm_projector.out_proj"),
      .modelslim =
          &(const struct vendor_recipe){ .is_static = true, .is_static_with_w4a8 = true } },
    { "gemma3", "gemma3_text", "language_model.model.", &gemma3_tower, .projectors = NULL },
    { "gemma4", "gemma4_text", "model.language_model.", &gemma4_tower, .projectors = NULL },
    { "llama4", "llama4_text", "language_model.model.", .tower = &llama4_tower },
    { "step3p7", "step3p5", "model.", .tower = &step_tower },
    { "glm5_next", "glm5_next_text", "model.language_model.", .tower = &glm_tower },
};

const struct multimodal *multimodal_of(json_object *config)
{
    for (size_t i = 0; i < COUNT_OF(multimodals); i++)
        if (text_is(config_model_type(config), multimodals[i].model_type))
            return &multimodals[i];
    return NULL;
}

const struct family *family_of(json_object *config)
{
    const struct multimodal *multimodal = multimodal_of(config);
    const char *model_type = config_model_type(multimodal ? config_of_text_model(config) : config);

    if (multimodal && multimodal->family)
        model_type = multimodal->family;
    for (const struct family *family = families; family->model_type; family++)
        if (text_is(model_type, family->model_type))
            return family;
    return NULL;
}

const char *embedding_name_for(const struct family *family, const char *prefix, struct arena *arena)
{
    return family->has_bare_names ? "embed" : arena_printf(arena, "%sembed_tokens", prefix);
}

const char *head_name_for(const struct family *family, const char *prefix)
{
    if (family->has_bare_names)
        return "head";

    return starts_with(prefix, "language_model.") ? "language_model.lm_head" : "lm_head";
}

const char *own_name(const struct rename *renames, const char *usual)
{
    for (size_t i = 0; i < MAX_RENAMES; i++)
        if (text_is(renames[i].usual, usual))
            return renames[i].own;
    return usual;
}

const char *own_path(const struct rename *renames, const char *parent, const char *usual,
                     struct arena *arena)
{
    if (!*usual || !*parent)
        return *usual ? usual : parent;
    return arena_printf(arena, "%s.%s", parent, own_name(renames, usual));
}

static const char *usual_name(const char *own)
{
    for (const struct family *family = families; family->model_type; family++)
        for (size_t i = 0; i < MAX_RENAMES && family->renames[i].own; i++)
            if (*family->renames[i].own == *own && text_is(family->renames[i].own, own))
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
