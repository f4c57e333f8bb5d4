#include "src/model/roles.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "formats/config.h"
#include "src/model/families.h"

const char *const role_names[ROLE_COUNT] = {
    [ROLE_PROJECTION] = "projections",
    [ROLE_EMBEDDING] = "embeddings",
    [ROLE_HEAD] = "heads",
    [ROLE_ROUTER] = "routers",
    [ROLE_TOWER] = "vision and audio layers",
    [ROLE_READ_AS_FLOAT] = "layers that servers need in float",
    [ROLE_EXPERT_STACK] = "stacks of experts",
    [ROLE_UNKNOWN] = "unrecognised layers",
};

static const char *const towers[] = { "visual",
                                      "vision_tower",
                                      "vision_model",
                                      "vision_encoder",
                                      "vision_embed_tokens",
                                      "vpm",
                                      "audio_tower",
                                      "audio_model",
                                      "audio_encoder",
                                      "multi_modal_projector",
                                      "mm_projector",
                                      "connector",
                                      "embed_vision",
                                      "embed_audio",
                                      "resampler",
                                      "resampler_model",
                                      "mlp1",
                                      "vit_large_projector",
                                      NULL };

/* Each glob below is for the last components of a name, as many as it has itself. */
static const char *const *const read_as_float =
    LIST("indexer.wk", "indexer.weights_proj", "compressor.*", "wo_a", "eh_proj", "[eh]_proj",
         "mtp.fc", "mtp_linear_proj.*", "in_proj_a", "in_proj_b", "in_proj_ba", "*_latent_proj");

/* Servers deal these out by head, though they are never quantized. */
static const char *const *const split_though_float =
    LIST("in_proj_[ab]", "in_proj_ba", "conv1d", "[qkv]_conv1d", "wo_a", "mtp.fc",
         "self_attn.[bg]_proj", "self_attn.[fg]_b_proj");

/* What no block's table has. The first rule that matches wins. */
static const struct {
    struct usage usage;
    const char *const *endings;
} rules[] = {
    { { ROLE_PROJECTION, SPLIT_ROWS, NULL },
      LIST("qkv_proj", "gate_up_proj", "wq_b", "wqkv", "W_pack", "query_key_value", "dense_h_to_4h",
           "in_proj_qkvz", "fc1", "fc_in", "shared_mlp.input_linear") },
    { { ROLE_PROJECTION, SPLIT_ROWS, "in_proj_qkvz" }, LIST("in_proj_qkv", "in_proj_z") },
    { { ROLE_PROJECTION, SPLIT_NONE, "fused_wqa_wkv" }, LIST("wq_a", "wkv") },
    { { ROLE_PROJECTION, SPLIT_COLUMNS, NULL },
      LIST("wo_b", "attention.wo", "*attention.dense", "dense_4h_to_h", "self_attn.dense",
           "self_attn.out_proj", "linear_attn.out_proj", "attn.out_proj", "fc2", "fc_out",
           "shared_mlp.output_linear") },
    { { ROLE_ROUTER, SPLIT_NONE, NULL }, LIST("router", "router.*", "moe_statics") },
    { { ROLE_HEAD, SPLIT_ROWS, NULL },
      LIST("lm_head", "head", "output", "output_layer", "embed_out", "score") },
    { { ROLE_EMBEDDING, SPLIT_ROWS, NULL },
      LIST("embed", "embed_tokens*", "embed_positions", "*embedding", "*embeddings", "embed_in",
           "wte", "wpe", "tok_emb") },
};

/* Families whose servers fuse more than that. */
static const struct {
    const char *family, *fused;
    const char *const *endings;
} family_fusions[] = {
    { "glm5_next*", "fused_qkvbfg_a_proj", LIST("[qkvb]_proj", "[fg]_a_proj") },
};

/* The text model of a multimodal one has a prefix. */
static const struct {
    const char *embedding, *head;
} tied_pairs[] = {
    { "model.embed_tokens.weight", HEAD_WEIGHT },
    { "model.language_model.embed_tokens.weight", HEAD_WEIGHT },
    { "model.text_model.embed_tokens.weight", HEAD_WEIGHT },
    { "language_model.model.embed_tokens.weight", "language_model." HEAD_WEIGHT },
};

static bool has_ending(const char *name, const char *const *endings)
{
    const char *last = last_part(name, '.'), *last_two = last - (last > name);

    while (last_two > name && last_two[-1] != '.')
        last_two--;
    for (; *endings; endings++)
        if (matches_any(strchr(*endings, '.') ? last_two : last, LIST(*endings)))
            return true;
    return false;
}

const char *tower_of(const char *module)
{
    for (const char *at = module; *at; at += *at == '.') {
        size_t length = strcspn(at, ".");
        for (const char *const *tower = towers; *tower; tower++)
            if (strlen(*tower) == length && memcmp(at, *tower, length) == 0)
                return *tower;
        at += length;
    }
    return NULL;
}

static struct usage usage_of(const char *module)
{
    const struct block_part *part = linear_part_named(last_part(module, '.'));

    if (part)
        return part->usage;
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (has_ending(module, rules[i].endings))
            return rules[i].usage;
    return (struct usage){ .role = ROLE_UNKNOWN };
}

enum role role_of(const char *module)
{
    if (tower_of(module))
        return ROLE_TOWER;
    return has_ending(module, read_as_float) ? ROLE_READ_AS_FLOAT : usage_of(module).role;
}

enum split split_of(const char *module)
{
    struct usage usage = usage_of(module);

    if (has_ending(module, split_though_float) && !tower_of(module))
        return SPLIT_ROWS;
    if (has_ending(module, LIST("indexer.wq_b")))
        return SPLIT_NONE;
    return role_of(module) == usage.role ? usage.split : SPLIT_NONE;
}

bool has_long_tail(const char *module)
{
    const struct block_part *part = linear_part_named(last_part(module, '.'));

    return part && part->has_long_tail;
}

const char *tied_head_of(const char *tensor)
{
    for (size_t i = 0; i < COUNT_OF(tied_pairs); i++)
        if (text_is(tensor, tied_pairs[i].embedding))
            return tied_pairs[i].head;
    return NULL;
}

bool is_router_tensor(const char *tensor)
{
    return has_ending(tensor, LIST("gate.*", "router.*", "shared_expert_gate.*", "moe_statics.*",
                                   "e_score_correction_bias", "expert_bias", "router_bias"));
}

size_t experts_prefix(const char *module)
{
    const char *found = strstr(module, ".experts.");
    return found ? found - module + strlen(".experts") : 0;
}

const char *fused_name_of(const char *module)
{
    return usage_of(module).fused;
}

const char *sibling_of(const char *module, const char *name, struct arena *arena)
{
    return arena_printf(arena, "%.*s%s", (int)(last_part(module, '.') - module), module, name);
}

const char *fused_group_of(const char *module, json_object *config, struct arena *arena)
{
    const char *fused = fused_name_of(module);
    size_t experts = experts_prefix(module);

    for (size_t i = 0; i < COUNT_OF(family_fusions); i++)
        if (has_ending(module, family_fusions[i].endings) && !tower_of(module) &&
            config_is_family(config, LIST(family_fusions[i].family)))
            return sibling_of(module, family_fusions[i].fused, arena);
    if ((!experts && !fused) || role_of(module) != ROLE_PROJECTION)
        return NULL;
    return experts ? arena_copy(arena, module, experts) : sibling_of(module, fused, arena);
}

bool stacks_experts(const char *tensor, struct shape shape)
{
    enum { LEAST_SIDE = 8 }; /* above the kernel of a convolution between layers */

    /* DBRX flattens its stacks to two axes. */
    if (shape.rank == 2)
        return matches_any(last_part(tensor, '.'), LIST("[wv][12]")) && experts_prefix(tensor);
    if (shape.rank != 3 || tower_of(tensor) ||
        matches_any(tensor, LIST("*conv*", "*embed*", "*scale*", "*bias*")))
        return false;
    return matches_any(tensor, LIST("*expert*", "*moe*")) ||
           (shape.dims[0] > 1 && shape.dims[1] >= LEAST_SIDE && shape.dims[2] >= LEAST_SIDE);
}

const char *experts_module_of(const char *tensor, struct arena *arena)
{
    size_t prefix = experts_prefix(tensor);

    if (prefix)
        return arena_copy(arena, tensor, prefix);
    return sibling_of(ends_with(tensor, ".weight") ? module_of(tensor).text : tensor, "experts",
                      arena);
}

bool is_attention(const char *module)
{
    return strstr(module, "attn.") || strstr(module, "attention.");
}

bool makes_cached_keys(const char *module)
{
    return ends_with(module, ".self_attn.k_proj") && role_of(module) == ROLE_PROJECTION;
}

/* Attention's output projection reads another input than q, k and v, so none can fuse them. */
bool has_unknown_fusion(const char *module)
{
    bool is_attention_output =
        is_attention(module) && has_ending(module, LIST("dense", "out_proj"));

    return role_of(module) == ROLE_UNKNOWN && !is_attention_output;
}

/* DeepSeek's and GLM's follow the last ordinary layer. */
bool is_mtp(const char *name, json_object *config)
{
    static const char layers[] = "model.layers.";

    if (!starts_with(name, layers))
        return matches_any(name, LIST("model.mtp_*", "mtp.*"));
    return strtoll(name + strlen(layers), NULL, 10) >=
           json_integer(config, "num_hidden_layers", INT64_MAX);
}

struct module_name module_of(const char *tensor)
{
    const char *dot = strrchr(tensor, '.');
    struct module_name module;
    size_t length = dot ? MIN((size_t)(dot - tensor), sizeof module.text - 1) : 0;

    memcpy(module.text, tensor, length);
    module.text[length] = '\0';
    return module;
}

struct module_name weight_name_of(const char *module)
{
    struct module_name weight;

    snprintf(weight.text, sizeof weight.text, "%s.weight", module);
    return weight;
}

bool is_latent_projection(const char *module)
{
    return text_is(fused_name_of(module), "fused_qkv_a_proj");
}
