#include "src/model/architecture.h"

#include <math.h>

#include "src/model/settings.h"

enum { MAX_WIDTH = 1 << 19, MAX_VOCABULARY = 1 << 24, MAX_DEPTH = 4096, MAX_EXPERTS = 65536 };

enum windowing { WINDOW_NEVER, WINDOW_IF_SET, WINDOW_IF_SWITCHED_ON, WINDOW_ALL_IF_SWITCHED_ON };

/* The routers, as far as their configs do not say. */
static const struct routing qwen_router = { .least_sum = 1e-20f };
static const struct routing deepseek_v2_router = { .group_score = GROUPS_BY_BEST };
static const struct routing deepseek_v3_router = {
    .is_sigmoid = true, .group_score = GROUPS_BY_BEST_TWO, .normalizes = true, .least_sum = 1e-20f
};
static const struct routing ernie_router = { .normalizes = true, .least_sum = 1e-12f };

/* A family selects among shared parts. A linear has a bias if the files have one. */
static const struct family {
    const char *model_type;
    const struct routing *router; /* NULL for a dense model */
    uint64_t head_width;          /* if the config has none; 0 for hidden / heads */
    double rotary_share, theta;   /* likewise; 0 for all of a head, and for 10000 */
    enum windowing windowing;
    bool has_head_norms, may_have_head_norms, is_latent, is_interleaved, has_router_bias;
    bool has_qkv_biases, lacks_output_bias, has_f32_router, has_dense_predictor;
} families[] = {
    { "llama", .windowing = WINDOW_NEVER },
    { "mistral", .windowing = WINDOW_IF_SET },
    { "qwen2", .windowing = WINDOW_IF_SWITCHED_ON, .has_qkv_biases = true,
      .lacks_output_bias = true },
    { "qwen3", .has_head_norms = true, .windowing = WINDOW_IF_SWITCHED_ON, .head_width = 128 },
    { "qwen3_moe", &qwen_router, .has_head_norms = true, .windowing = WINDOW_ALL_IF_SWITCHED_ON },
    { "deepseek_v2", &deepseek_v2_router, .is_latent = true, .is_interleaved = true },
    { "deepseek_v3", &deepseek_v3_router, .is_latent = true, .is_interleaved = true,
      .has_router_bias = true },
    { "kimi_k2", &deepseek_v3_router, .is_latent = true, .is_interleaved = true,
      .has_router_bias = true },
    { "ernie4_5_moe", &ernie_router, .is_interleaved = true, .has_router_bias = true,
      .theta = 500000, .has_f32_router = true, .has_dense_predictor = true },
    { "glm4_moe", &deepseek_v3_router, .has_router_bias = true, .rotary_share = 0.5,
      .may_have_head_norms = true, .lacks_output_bias = true },
};

/* A Mistral with layer_types is a Ministral to transformers, and slides only where they say. */
static void read_window(struct architecture *architecture, const struct family *family,
                        const struct settings *settings)
{
    json_object *config = settings->config;
    bool is_switched = family->windowing >= WINDOW_IF_SWITCHED_ON;
    int64_t unset = json_object_object_get_ex(config, "sliding_window", NULL) ? 0 : 4096;

    if (family->windowing == WINDOW_NEVER ||
        (is_switched && !read_flag(settings, config, "use_sliding_window", false)))
        return;
    int64_t window = read_integer(settings, "sliding_window", unset);
    architecture->window = MAX(window, 0);
    if (family->windowing == WINDOW_IF_SWITCHED_ON)
        architecture->first_windowed = read_integer(settings, "max_window_layers", 28);
    if (family->windowing != WINDOW_ALL_IF_SWITCHED_ON)
        architecture->layer_types = read_list(settings, "layer_types");
}

/* A head is [plain channels, rotary ones], and there are as many key heads as query heads. */
static void read_latent_heads(struct architecture *out, const struct settings *settings)
{
    out->kv_heads = out->heads;
    out->kv_rank = read_size(settings, "kv_lora_rank", 0, MAX_WIDTH);
    if (json_member(settings->config, "q_lora_rank"))
        out->q_rank = read_size(settings, "q_lora_rank", 0, MAX_WIDTH);
    out->rope.width = read_size(settings, "qk_rope_head_dim", 0, MAX_WIDTH);
    out->head_width = read_size(settings, "qk_nope_head_dim", 0, MAX_WIDTH) + out->rope.width;
    out->value_width = read_size(settings, "v_head_dim", 0, MAX_WIDTH);
}

static void read_plain_heads(struct architecture *out, const struct family *family,
                             const struct settings *settings)
{
    json_object *config = settings->config, *rope = json_member(config, "rope_parameters");
    uint64_t usual_width =
        family->head_width ? family->head_width : MAX(out->hidden / out->heads, 1);

    out->kv_heads = read_size(settings, "num_key_value_heads", out->heads,
                              has_error(settings->err) ? MAX_WIDTH : (int64_t)out->heads);
    out->value_width = out->rope.width = out->head_width =
        read_size(settings, "head_dim", usual_width, MAX_WIDTH);
    if (family->rotary_share) {
        double share =
            read_real(settings, json_member(rope, "partial_rotary_factor") ? rope : config,
                      "partial_rotary_factor", family->rotary_share, 0);
        out->rope.width = (size_t)((double)out->head_width * fmin(share, 1));
    }
    out->has_head_norms =
        family->has_head_norms ||
        (family->may_have_head_norms && read_flag(settings, config, "use_qk_norm", false));
    if (out->heads % out->kv_heads && !has_error(settings->err))
        bad_setting(settings, "num_key_value_heads", "a divisor of num_attention_heads");
}

static void read_routing(struct routing *out, const struct family *family,
                         const struct settings *settings)
{
    json_object *config = settings->config;
    const char *count = first_key(
        settings, LIST("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"));

    *out = *family->router;
    out->experts = read_size(settings, count, 0, MAX_EXPERTS);
    out->picks = read_size(settings, first_key(settings, LIST("num_experts_per_tok", "moe_k")), 0,
                           (int64_t)out->experts);
    out->scale = (float)read_real(settings, config, "routed_scaling_factor", 1, 0);
    out->least_sum = (float)read_real(settings, config, "moe_norm_min", out->least_sum, -1);
    /* transformers ignores the flag in DeepSeek V2, and ERNIE has none. */
    if (family->router == &qwen_router || family->router == &deepseek_v3_router)
        out->normalizes = read_flag(settings, config, "norm_topk_prob", out->normalizes);
    if (out->group_score == GROUPS_BY_BEST &&
        !text_is(json_string(config, "topk_method"), "group_limited_greedy"))
        out->group_score = GROUPS_NONE;
    if (out->group_score == GROUPS_NONE)
        return;
    out->groups = read_size(settings, "n_group", 1, (int64_t)out->experts);
    out->kept_groups = read_size(settings, "topk_group", 1, (int64_t)out->groups);
    if (out->experts % out->groups || out->experts / out->groups * out->kept_groups < out->picks)
        bad_setting(settings, "n_group",
                    "a divisor of the experts, with enough of them in topk_group");
}

static void read_experts(struct architecture *out, const struct family *family,
                         const struct settings *settings)
{
    int64_t shared = read_integer(
        settings, first_key(settings, LIST("n_shared_experts", "moe_num_shared_experts")), 0);

    read_routing(&out->routing, family, settings);
    out->has_router_bias = family->has_router_bias;
    out->expert_width = read_size(settings, "moe_intermediate_size", 0, MAX_WIDTH);
    out->shared_width = out->expert_width * MIN(MAX(shared, 0), MAX_EXPERTS);
    out->first_sparse = read_integer(
        settings, first_key(settings, LIST("first_k_dense_replace", "moe_layer_start_index")), 0);
    out->last_sparse = read_integer(settings, "moe_layer_end_index", -1); /* -1 wraps to no end */
    out->sparse_step =
        read_size(settings, first_key(settings, LIST("decoder_sparse_step", "moe_layer_interval")),
                  1, MAX_DEPTH);
    out->dense_layers = read_list(settings, "mlp_only_layers");
    if (json_length(out->dense_layers) > MAX_DEPTH)
        bad_setting(settings, "mlp_only_layers", "no longer than the model");
}

static void refuse_family(const struct checkpoint *checkpoint, const char *model_type,
                          struct error *err)
{
    struct arena arena = { 0 };
    struct text_stream known;

    text_stream_open(&known);
    for (size_t i = 0; i < COUNT_OF(families); i++)
        fprintf(known.file, "%s%s", i ? ", " : "", families[i].model_type);
    error_add(err, BLAME_INPUT, "%s: model_type %s is not a family that requant can run (%s)",
              checkpoint->path, model_type, text_stream_close(&known, &arena));
    arena_free(&arena);
}

static const struct family *find_family(const struct checkpoint *checkpoint, struct error *err)
{
    const char *model_type = config_model_type(checkpoint->config);

    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (text_is(model_type, families[i].model_type))
            return &families[i];
    err->is_unsupported = true;
    if (model_type)
        refuse_family(checkpoint, model_type, err);
    else
        error_add(err, BLAME_INPUT,
                  "%s: no " CONFIG_NAME " gives its model_type, so it cannot be run",
                  checkpoint->path);
    return NULL;
}

int architecture_read_shapes(struct architecture *architecture, const struct checkpoint *checkpoint,
                             struct error *err)
{
    const struct family *family = find_family(checkpoint, err);
    json_object *config = checkpoint->config;
    struct settings settings = { config, checkpoint->folder, err };

    if (!family)
        return -1;
    *architecture = (struct architecture){
        .model_type = family->model_type,
        .is_tied =
            read_flag(&settings, config, "tie_word_embeddings", config_ties_embeddings(config)),
        .has_qkv_biases =
            family->has_qkv_biases || read_flag(&settings, config, "attention_bias", false),
        .has_f32_router = family->has_f32_router,
        .has_dense_predictor = family->has_dense_predictor,
    };
    architecture->has_output_bias = architecture->has_qkv_biases && !family->lacks_output_bias;
    architecture->vocabulary = read_size(&settings, "vocab_size", 0, MAX_VOCABULARY);
    architecture->hidden = read_size(&settings, "hidden_size", 0, MAX_WIDTH);
    architecture->intermediate = read_size(&settings, "intermediate_size", 0, MAX_WIDTH);
    architecture->depth = read_size(&settings, "num_hidden_layers", 0, MAX_DEPTH);
    architecture->heads = read_size(&settings, "num_attention_heads", 0, MAX_WIDTH);
    if (family->is_latent)
        read_latent_heads(architecture, &settings);
    else
        read_plain_heads(architecture, family, &settings);
    if (family->router)
        read_experts(architecture, family, &settings);
    return has_error(err) ? -1 : 0;
}

int architecture_read_arithmetic(struct architecture *out, const struct checkpoint *checkpoint,
                                 struct error *err)
{
    const struct family *family = find_family(checkpoint, err);
    struct settings settings = { checkpoint->config, checkpoint->folder, err };

    if (!family)
        return -1;
    out->epsilon = read_real(&settings, settings.config, "rms_norm_eps", 1e-6, 0);
    out->rope.is_interleaved =
        family->is_interleaved && read_flag(&settings, settings.config, "rope_interleave", true);

    double boost = read_rope(&out->rope, &settings, family->theta ? family->theta : 10000);
    out->attention_scale = (family->is_latent ? boost * boost : 1) / sqrt((double)out->head_width);
    read_window(out, family, &settings);
    return has_error(err) ? -1 : 0;
}

static void check_implemented(const struct architecture *architecture,
                              const struct settings *settings)
{
    const char *activation = json_string(settings->config, "hidden_act");

    if (activation && !text_is(activation, "silu") && !text_is(activation, "swish"))
        not_implemented(settings, "hidden_act", activation);
    if (!read_flag(settings, settings->config, "is_causal", true))
        not_implemented(settings, "is_causal", "false");
    check_rope_implemented(&architecture->rope, settings);
    for (size_t i = 0; i < json_length(architecture->layer_types); i++) {
        json_object *type = json_object_array_get_idx(architecture->layer_types, i);
        if (!text_is(json_text(type), "full_attention") &&
            !text_is(json_text(type), "sliding_attention")) {
            not_implemented(settings, "entry in layer_types", json_compact(type));
            return;
        }
    }
}

int architecture_read(struct architecture *architecture, const struct checkpoint *checkpoint,
                      struct error *err)
{
    if (architecture_read_shapes(architecture, checkpoint, err) ||
        architecture_read_arithmetic(architecture, checkpoint, err))
        return -1;
    check_implemented(architecture,
                      &(struct settings){ checkpoint->config, checkpoint->folder, err });
    return has_error(err) ? -1 : 0;
}

uint64_t attention_window(const struct architecture *architecture, size_t layer)
{
    json_object *types = architecture->layer_types;
    bool slides =
        layer < json_length(types)
            ? text_is(json_text(json_object_array_get_idx(types, layer)), "sliding_attention")
            : layer >= architecture->first_windowed;
    return slides ? architecture->window : 0;
}

bool is_sparse_layer(const struct architecture *architecture, size_t layer)
{
    for (size_t i = 0; i < json_length(architecture->dense_layers); i++)
        if (json_object_get_int64(json_object_array_get_idx(architecture->dense_layers, i)) ==
            (int64_t)layer)
            return false;
    return architecture->routing.experts && layer >= architecture->first_sparse &&
           layer <= architecture->last_sparse && (layer + 1) % architecture->sparse_step == 0;
}
