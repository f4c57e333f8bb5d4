#include "src/target/mindie.h"

static bool is_family(json_object *config, const char *const *globs)
{
    const char *model_type = json_string(config, "model_type");
    return model_type && matches_any(model_type, globs);
}

bool mindie_assumes_static_attention(json_object *config)
{
    return is_family(config, LIST("qwen*moe*", "ernie*moe*"));
}

bool mindie_refuses_attention(json_object *config, enum scheme scheme)
{
    if (is_family(config, LIST("glm4_moe")))
        return scheme != SCHEME_W8A8_STATIC;
    return scheme == SCHEME_W8A8 && is_family(config, LIST("qwen3_vl_moe"));
}

const char *mindie_attention_key(json_object *config)
{
    if (is_family(config, LIST("deepseek*", "kimi_k2")))
        return "mla_quantize";
    return mindie_assumes_static_attention(config) || is_family(config, LIST("glm4_moe"))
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
