#include "src/model/roles.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "formats/config.h"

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
                                      "embed_vision",
                                      "embed_audio",
                                      "resampler",
                                      "resampler_model",
                                      "mlp1",
                                      NULL };

/* Each glob is for the last components of a name, as many as it has itself. The first rule that
 * matches wins. */
static const struct {
    enum role role;
    const char *const *endings;
} rules[] = {
    { ROLE_READ_AS_FLOAT, LIST("kv_b_proj", "indexer.wk", "indexer.weights_proj", "compressor.*",
                               "wo_a", "eh_proj", "mtp.fc", "mtp_linear_proj.*", "in_proj_a",
                               "in_proj_b", "in_proj_ba", "*_latent_proj") },
    { ROLE_PROJECTION,
      LIST("[qkvo]_proj", "qkv_proj", "gate_proj", "up_proj", "down_proj", "gate_up_proj",
           "q_[ab]_proj", "kv_a_proj_with_mqa", "w[123]", "wq_[ab]", "wkv", "wo_b", "wqkv",
           "attention.wo", "W_pack", "query_key_value", "*attention.dense", "dense_h_to_4h",
           "dense_4h_to_h", "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "linear_attn.out_proj") },
    { ROLE_ROUTER, LIST("gate", "router", "router.*", "shared_expert_gate", "moe_statics") },
    { ROLE_HEAD, LIST("lm_head", "head", "output", "output_layer", "embed_out", "score") },
    { ROLE_EMBEDDING, LIST("embed", "embed_tokens*", "embed_positions", "*embedding", "*embeddings",
                           "embed_in", "wte", "wpe") },
};

static const struct fusion {
    const char *name;
    const char *const *parts;
} fusions[] = {
    { "qkv_proj", LIST("[qkv]_proj") },
    { "gate_up_proj", LIST("gate_proj", "up_proj", "w[13]") },
    { "fused_qkv_a_proj", LIST("q_a_proj", "kv_a_proj_with_mqa") },
    { "in_proj_qkvz", LIST("in_proj_qkv", "in_proj_z") },
    { "fused_wqa_wkv", LIST("wq_a", "wkv") },
};

/* Families whose servers fuse more than that. */
static const struct {
    const char *family;
    struct fusion fusion;
} family_fusions[] = {
    { "glm5_next*", { "fused_qkvbfg_a_proj", LIST("[qkvb]_proj", "[fg]_a_proj") } },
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

enum role role_of(const char *module)
{
    if (tower_of(module))
        return ROLE_TOWER;
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (has_ending(module, rules[i].endings))
            return rules[i].role;
    return ROLE_UNKNOWN;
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
    for (size_t i = 0; i < COUNT_OF(fusions); i++)
        if (has_ending(module, fusions[i].parts))
            return fusions[i].name;
    return NULL;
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
        if (has_ending(module, family_fusions[i].fusion.parts) && !tower_of(module) &&
            config_is_family(config, LIST(family_fusions[i].family)))
            return sibling_of(module, family_fusions[i].fusion.name, arena);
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

/* DeepSeek's and GLM's follow the last ordinary layer. */
bool is_mtp(const char *name, json_object *config)
{
    static const char linears[] = "model.layers.";

    if (!starts_with(name, linears))
        return matches_any(name, LIST("model.mtp_*", "mtp.*"));
    return strtoll(name + strlen(linears), NULL, 10) >=
           json_integer(config, "num_hidden_layers", INT64_MAX);
}

struct module_name module_of(const char *tensor)
{
    const char *dot = strrchr(tensor, '.');
    struct module_name module;

    snprintf(module.text, sizeof module.text, "%.*s", dot ? (int)(dot - tensor) : 0, tensor);
    return module;
}

bool is_latent_projection(const char *module)
{
    return text_is(fused_name_of(module), "fused_qkv_a_proj");
}
