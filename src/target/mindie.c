#include "src/target/mindie.h"

#include <string.h>

/* The models of MindIE 3.0, by model_type. */
static const char *const families[] = { "baichuan",
                                        "bloom",
                                        "chatglm",
                                        "deepseek",
                                        "deepseek_v2",
                                        "deepseek_v3",
                                        "deepseek_v32",
                                        "ernie_moe",
                                        "ernie4_5_moe",
                                        "glm4_moe",
                                        "glm4v",
                                        "glm41v",
                                        "hunyuan",
                                        "internlm[23]",
                                        "internlmxcomposer2",
                                        "internvl",
                                        "internvl_chat",
                                        "janus",
                                        "kimi_k2",
                                        "llama",
                                        "llava",
                                        "llava_next",
                                        "llava_next_video",
                                        "minicpm",
                                        "minicpm_qwen2_v2",
                                        "minicpmv",
                                        "mistral",
                                        "mixtral",
                                        "mllama",
                                        "multi_modality",
                                        "phi3",
                                        "qwen[23]",
                                        "qwen[23]_moe",
                                        "qwen2_audio",
                                        "qwen2_vl",
                                        "qwen2_5_vl",
                                        "qwen3_vl",
                                        "qwen3_vl_moe",
                                        "telechat",
                                        "vita",
                                        "vita-qwen2",
                                        "yivl",
                                        NULL };

bool mindie_lacks_family(json_object *config)
{
    return config_model_type(config) && !config_is_family(config, families);
}

bool mindie_assumes_static_attention(json_object *config)
{
    return config_is_family(config, LIST("qwen*moe*", "ernie*moe*"));
}

bool mindie_needs_split_experts(json_object *config)
{
    return config_is_family(config, families) && !config_is_family(config, LIST("qwen3_vl_moe"));
}

bool mindie_joins_latent_projections(json_object *config)
{
    return config_is_family(config, LIST("deepseek_v[23]", "kimi_k2")) &&
           json_member(config, "q_lora_rank");
}

const char *mindie_attention_key(json_object *config)
{
    if (config_is_family(config, LIST("deepseek*", "kimi_k2")))
        return "mla_quantize";
    return mindie_assumes_static_attention(config) || config_is_family(config, LIST("glm4_moe"))
               ? "attn_quantize"
               : NULL;
}

const char *mindie_unknown_rope_key(json_object *config)
{
    static const char *const known[] = { "type",
                                         "rope_type",
                                         "rope_theta",
                                         "factor",
                                         "attention_factor",
                                         "long_factor",
                                         "short_factor",
                                         "low_freq_factor",
                                         "high_freq_factor",
                                         "beta_fast",
                                         "beta_slow",
                                         "mrope_section",
                                         "mrope_interleaved",
                                         "original_max_position_embeddings",
                                         NULL };

    if (text_is(mindie_attention_key(config), "mla_quantize"))
        return NULL; /* DeepSeek's loader reads the object itself */
    for (struct lh_entry *at = json_members(json_member(config, "rope_scaling")); at; at = at->next)
        if (!matches_any(lh_entry_k(at), known))
            return lh_entry_k(at);
    return NULL;
}

static void copy_if_absent(json_object *to, json_object *from, const char *key)
{
    if (json_member(from, key) && !json_member(to, key))
        json_object_object_add(to, key, json_object_get(json_member(from, key)));
}

void mindie_adapt_config(json_object *config, enum dtype dtype)
{
    json_object *rope = json_member(config, "rope_parameters");
    const char *type = json_string(rope, "rope_type");

    json_set_string(config, "torch_dtype", torch_dtype_name(dtype));
    copy_if_absent(config, rope, "rope_theta");
    copy_if_absent(config, rope, "partial_rotary_factor");
    if (!type || text_is(type, "default") || json_member(config, "rope_scaling"))
        return;
    json_object *scaling = json_set_object(config, "rope_scaling");
    json_set_string(scaling, "type", type);
    for (struct lh_entry *at = json_members(rope); at; at = at->next)
        if (!text_is(lh_entry_k(at), "partial_rotary_factor"))
            json_object_object_add(scaling, lh_entry_k(at), json_object_get(lh_entry_v(at)));
}

void mindie_complete_config(json_object *config)
{
    json_object *scaling = json_member(config, "rope_scaling");
    bool is_deepseek = config_is_family(config, LIST("deepseek_v[23]", "kimi_k2"));

    if ((is_deepseek || config_is_family(config, LIST("glm4_moe"))) && !scaling)
        json_object_object_add(config, "rope_scaling", NULL);
    if ((is_deepseek || config_is_family(config, LIST("qwen[23]_moe"))) &&
        json_string(scaling, "rope_type") && !json_member(scaling, "type"))
        json_set_string(scaling, "type", json_string(scaling, "rope_type"));
    /* It would assume 60. */
    if (config_is_family(config, LIST("qwen[23]_moe")) && !json_member(config, "num_experts") &&
        json_member(config, "num_local_experts"))
        json_set_integer(config, "num_experts", json_integer(config, "num_local_experts", 0));
    /* The only method that transformers has for these, so it no longer saves the key. */
    if (config_is_family(config, LIST("deepseek_v3", "kimi_k2")) &&
        !json_member(config, "topk_method"))
        json_set_string(config, "topk_method", "noaux_tc");
}

/* The first key that the two functions above would add. */
static const char *added_key(json_object *before, json_object *after)
{
    for (struct lh_entry *at = json_members(after); at; at = at->next)
        if (!json_object_object_get_ex(before, lh_entry_k(at), NULL) &&
            !text_is(lh_entry_k(at), "torch_dtype"))
            return lh_entry_k(at);
    return NULL;
}

struct short_text mindie_missing_key(json_object *config)
{
    struct short_text key = { "" };
    json_object *complete = NULL;

    json_object_deep_copy(config, &complete, NULL);
    mindie_adapt_config(must(complete), DTYPE_BF16);
    mindie_complete_config(complete);
    if (added_key(config, complete))
        snprintf(key.text, sizeof key.text, "%s", added_key(config, complete));
    json_object_put(complete);
    return key;
}

bool mindie_drops_bias(json_object *config, const char *tensor)
{
    return (ends_with(tensor, "_proj.bias") &&
            config_is_family(config, LIST("llama", "mistral", "ernie4_5_moe"))) ||
           (ends_with(tensor, ".o_proj.bias") && config_is_family(config, LIST("qwen3")));
}

const char *mindie_name_for(const char *tensor, struct arena *arena)
{
    const char *moved = strstr(tensor, ".gate.moe_statics.");

    if (!moved)
        return tensor;
    return arena_printf(arena, "%.*s%s", (int)(moved - tensor), tensor, moved + strlen(".gate"));
}

bool mindie_lacks_version(json_object *config)
{
    return config_is_family(config, LIST("qwen[23]", "qwen[23]_moe")) &&
           !json_object_object_get_ex(config, "transformers_version", NULL);
}
