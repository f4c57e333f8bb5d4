#include "formats/config.h"

#include <json-c/json_visit.h>
#include <string.h>

/* In order of precedence. */
static const char *const dtype_keys[] = { "dtype", "torch_dtype" };

/* How the Ascend layouts tell of quantization. */
static const char *const ascend_keys[] = { "quantize", "attn_quantize", "mla_quantize",
                                           "moe_quantize", "mtp_quantize" };

const char *torch_dtype_name(enum dtype dtype)
{
    if (dtype == DTYPE_BF16)
        return "bfloat16";
    return dtype == DTYPE_F16 ? "float16" : "float32";
}

static enum dtype dtype_under(json_object *object, const char *key)
{
    for (enum dtype dtype = DTYPE_BF16; dtype <= DTYPE_F32; dtype++)
        if (text_is(json_string(object, key), torch_dtype_name(dtype)))
            return dtype;
    return DTYPE_NONE;
}

enum dtype config_dtype(json_object *config)
{
    json_object *places[] = { config, json_member(config, "text_config") };

    for (size_t i = 0; i < COUNT_OF(places); i++)
        for (size_t k = 0; k < COUNT_OF(dtype_keys); k++)
            if (dtype_under(places[i], dtype_keys[k]))
                return dtype_under(places[i], dtype_keys[k]);
    return DTYPE_NONE;
}

json_object *config_of_text_model(json_object *config)
{
    json_object *nested = json_member(config, "text_config");

    return nested ? nested : config;
}

/* msModelSlim's legacy layout calls both DeepSeek V2 and V3 so. V3's router tells them apart. */
static const char *deepseek_version(json_object *config)
{
    bool is_v3 = text_is(json_string(config, "topk_method"), "noaux_tc") ||
                 text_is(json_string(config, "scoring_func"), "sigmoid") ||
                 strstr(json_compact(json_member(config, "architectures")), "V3");

    return is_v3 ? "deepseek_v3" : "deepseek_v2";
}

const char *config_model_type(json_object *config)
{
    const char *stated = json_string(config, "model_type");

    return text_is(stated, LEGACY_DEEPSEEK) ? deepseek_version(config) : stated;
}

bool config_is_family(json_object *config, const char *const *globs)
{
    const char *model_type = config_model_type(config);

    return model_type && matches_any(model_type, globs);
}

bool config_is_class(json_object *config, const char *const *globs)
{
    const char *name = json_text(json_element(json_member(config, "architectures"), 0));

    return name && matches_any(name, globs);
}

bool config_ties_embeddings(json_object *config)
{
    static const char key[] = "tie_word_embeddings";
    bool is_usual = config_is_family(config, LIST("ernie*", "gemma*"));

    return json_flag(config, key, json_flag(config_of_text_model(config), key, is_usual));
}

uint64_t config_experts(json_object *config)
{
    const char *const *keys =
        LIST("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts");
    int64_t experts = 0;

    for (; *keys && experts <= 0; keys++)
        experts = json_integer(config_of_text_model(config), *keys, 0);
    return (uint64_t)MAX(experts, 0);
}

json_object *config_quantization(json_object *config)
{
    json_object *found = json_member(config, "quantization_config");

    if (!found)
        found = json_member(json_member(config, "text_config"), "quantization_config");
    return found ? found : json_member(config, "compression_config");
}

/* Called for the config and everything in it; the types are json-c's. */
static int rewrite(json_object *object, int flags, json_object *parent, const char *key, size_t *at,
                   void *context)
{
    const char *name = torch_dtype_name(*(const enum dtype *)context);

    (void)key, (void)at;
    if ((flags & JSON_C_VISIT_SECOND) || !json_object_is_type(object, json_type_object))
        return JSON_C_VISIT_RETURN_CONTINUE;
    json_object_object_del(object, "quantization_config");
    json_object_object_del(object, "compression_config");
    for (size_t k = 0; k < COUNT_OF(ascend_keys) && !parent; k++)
        json_object_object_del(object, ascend_keys[k]);
    json_object_object_del(object, "expert_dtype");

    bool has_dtype = false;
    for (size_t k = 0; k < COUNT_OF(dtype_keys); k++)
        if (dtype_under(object, dtype_keys[k]) || (!parent && json_member(object, dtype_keys[k]))) {
            json_set_string(object, dtype_keys[k], name);
            has_dtype = true;
        }
    if (!parent && !has_dtype)
        json_set_string(object, "torch_dtype", name); /* the spelling that every version reads */
    return JSON_C_VISIT_RETURN_CONTINUE;
}

json_object *config_for_floats(json_object *config, enum dtype dtype)
{
    json_object *copy = config ? NULL : json_object_new_object();

    if (config)
        json_object_deep_copy(config, &copy, NULL);
    json_c_visit(must(copy), 0, rewrite, &dtype);
    json_object_object_del(copy, "transformers_weights"); /* names a file of the source */
    if (text_is(json_string(copy, "model_type"), LEGACY_DEEPSEEK))
        json_set_string(copy, "model_type", deepseek_version(copy));
    return copy;
}
