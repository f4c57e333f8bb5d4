/* MindIE. Its ATB loader takes a linear's scheme from config.json, not from the description: one
 * for attention and one for the rest, with any linear free to be float instead. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "formats/dialects/ascend.h"
#include "src/model/roles.h"
#include "src/target/target.h"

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

/* Whether attention is taken to be static beside dynamic MLPs, if its key is absent. */
static bool assumes_static_attention(json_object *config)
{
    return config_is_family(config, LIST("qwen*moe*", "ernie*moe*"));
}

static bool needs_split_experts(json_object *config)
{
    return config_is_family(config, families) && !config_is_family(config, LIST("qwen3_vl_moe"));
}

/* DeepSeek-V3.2 always runs these in one kernel, which takes static scales. */
static bool is_in_v32_kernel(json_object *config, const char *linear)
{
    return config_is_family(config, LIST("deepseek_v32")) &&
           (is_latent_projection(linear) || ends_with(linear, ".q_b_proj"));
}

/* It joins q_a_proj and kv_a_proj_with_mqa by the scheme of all attention, and so crashes where one
 * layer has them in float. */
static bool is_joined_as_int8(json_object *config, const char *linear)
{
    return is_latent_projection(linear) &&
           config_is_family(config, LIST("deepseek_v[23]", "kimi_k2")) &&
           json_member(config, "q_lora_rank");
}

static bool needs_static(json_object *config, const char *linear)
{
    return is_joined_as_int8(config, linear) || is_in_v32_kernel(config, linear);
}

/* It hands the graph the weights of Qwen2-MoE's shared expert without their scales. */
static bool needs_float(json_object *config, const char *linear)
{
    return strstr(linear, ".shared_expert.") && config_is_family(config, LIST("qwen2_moe"));
}

/* The key that gives attention its own scheme in this family, or NULL if there is none. */
static const char *attention_key(json_object *config)
{
    if (config_is_family(config, LIST("deepseek*", "kimi_k2")))
        return "mla_quantize";
    return assumes_static_attention(config) || config_is_family(config, LIST("glm4_moe"))
               ? "attn_quantize"
               : NULL;
}

/* ---- What is written for it ---- */

static void copy_if_absent(json_object *to, json_object *from, const char *key)
{
    if (json_member(from, key) && !json_member(to, key))
        json_object_object_add(to, key, json_object_get(json_member(from, key)));
}

/* Adds transformers 4's spellings of keys that transformers 5 has renamed. */
static void adapt_config(json_object *config, enum dtype dtype)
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

/* Adds the keys that a family's loader demands, and that transformers 5 leaves out. */
static void complete_config(json_object *config)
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

/* transformers 5 moves ERNIE's router bias. */
static const char *tensor_name(const char *tensor, struct arena *arena)
{
    const char *moved = strstr(tensor, ".gate.moe_statics.");

    if (!moved)
        return tensor;
    return arena_printf(arena, "%.*s%s", (int)(moved - tensor), tensor, moved + strlen(".gate"));
}

/* Any value will do, null too. */
static bool lacks_version(json_object *config)
{
    return config_is_family(config, LIST("qwen[23]", "qwen[23]_moe")) &&
           !json_object_object_get_ex(config, "transformers_version", NULL);
}

/* Qwen3-VL has its RoPE in text_config, and MindIE reads mrope_section from rope_scaling. */
static bool lacks_mrope_section(json_object *config)
{
    json_object *text = config_of_text_model(config);

    return config_is_family(config, LIST("qwen3_vl", "qwen3_vl_moe")) &&
           json_member(text, "rope_parameters") && !json_member(text, "rope_scaling");
}

static void add_mrope_section(json_object *text)
{
    json_object *rope = json_member(text, "rope_parameters");

    copy_if_absent(text, rope, "rope_theta");
    json_object_object_add(text, "rope_scaling", json_object_get(rope));
}

static void edit_config(json_object *config, enum dtype dtype, const struct target *target)
{
    if (lacks_mrope_section(config))
        add_mrope_section(config_of_text_model(config));
    adapt_config(config, dtype);
    complete_config(config);
    if (!target->is_engine_implied && lacks_version(config))
        json_object_object_add(config, "transformers_version", NULL);
}

static void state_schemes(json_object *config, enum dtype dtype, struct scheme_use use)
{
    const char *key = attention_key(config), *type = ascend_config_type(main_scheme(use));

    adapt_config(config, dtype);
    json_set_string(config, "quantize", type);
    if (key && use.in_attention)
        json_set_string(config, key, ascend_config_type(first_scheme_in(use.in_attention)));
    if (is_w4a8(first_scheme_in(use.in_experts)))
        json_set_string(config, "moe_quantize",
                        ascend_config_type(first_scheme_in(use.in_experts)));
    if (use.in_mtp_layer)
        json_set_string(config, "mtp_quantize", type);
}

/* ---- Checks of the config and the tensors ---- */

/* The MTP layer is loaded only if it is asked for. */
static const char *why_v32_is_unloadable(const struct folder_view *view)
{
    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        struct module_name module = module_of(tensor->name);
        if (!ends_with(tensor->name, ".weight") || is_mtp(tensor->name, view->config))
            continue;
        if (is_in_v32_kernel(view->config, module.text) &&
            !shards_find(view->stored, module.text, ".deq_scale"))
            return "it takes DeepSeek-V3.2 only with static W8A8 in every q_a_proj, q_b_proj and "
                   "kv_a_proj_with_mqa, which `requant quantize --scheme w8a8-static` gives";
        if (ends_with(module.text, ".indexer.wq_b") && !is_plain_float(tensor->dtype))
            return "it would take the codes of indexer.wq_b for floats";
    }
    return NULL;
}

static bool has_w4a8(const struct folder_view *view)
{
    for (size_t i = 0; i < view->stored->tensors.count; i++)
        if (ends_with(view->stored->tensors.items[i].name, ".scale_bias"))
            return true;
    return false;
}

static const char *why_unloadable(const struct folder_view *view)
{
    json_object *config = view->config;
    const char *rope_type = json_string(json_member(config, "rope_scaling"), "type");
    bool has_prefix = shards_find(view->stored, "transformer.word_embeddings", ".weight");
    const struct stored_tensor *tower =
        shards_find(view->stored, "model.visual.blocks.0.attn.qkv", ".weight");
    const char *quantize = json_string(config, "quantize");

    if (shards_find(view->stored, "score", ".weight") ||
        shards_find(view->stored, "score.0", ".weight"))
        return "it only generates text, and this is a classifier";
    if (shards_find(view->stored, "embed_tokens", ".weight"))
        return "it only generates text, and this has the tensor names of an embedding model (for "
               "which vLLM may need --runner pooling)";
    if (!config_is_family(config, LIST("deepseek_v[23]", "kimi_k2")) && has_w4a8(view))
        return "it has no W4A8 experts for this family";
    if (dialect_cache_code(view->dialect) == CODE_INT8 &&
        !config_is_family(
            config, LIST("llama", "mistral", "qwen[23]", "baichuan", "chatglm", "internlm[23]")))
        return "it has no INT8 cache for this family";
    if (config_is_family(config, LIST("phi3")) && !text_is(rope_type, "su") &&
        !text_is(rope_type, "yarn"))
        return "it takes Phi-3 only with a rope_scaling of type su or yarn";
    if (config_is_family(config, LIST("bloom")) && has_prefix != (view->dialect->format != 0))
        return "it needs \"transformer.\" before the names of a quantized BLOOM, and not before "
               "those of a float one";
    if (tower && is_plain_float(tower->dtype) &&
        (text_is(quantize, "w8a8") || text_is(quantize, "w8a8_dynamic")) &&
        config_is_family(config, LIST("qwen3_vl", "qwen3_vl_moe")))
        return "it takes Qwen3-VL in float (`requant convert`), or in W8A8 with a static vision "
               "tower, and this tower is float";
    return config_is_family(config, LIST("deepseek_v32")) ? why_v32_is_unloadable(view) : NULL;
}

/* A key of rope_scaling on which the ATB loader's common parser fails, or NULL. */
static const char *unknown_rope_key(json_object *config)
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

    if (text_is(attention_key(config), "mla_quantize"))
        return NULL; /* DeepSeek's loader reads the object itself */
    for (struct lh_entry *at = json_members(json_member(config, "rope_scaling")); at; at = at->next)
        if (!matches_any(lh_entry_k(at), known))
            return lh_entry_k(at);
    return NULL;
}

/* The first key that edit_config() would add, other than those that have checks of their own. */
static void check_config_is_complete(const struct folder_view *view)
{
    json_object *complete = NULL;

    json_object_deep_copy(view->config, &complete, NULL);
    adapt_config(must(complete), DTYPE_BF16);
    complete_config(complete);
    for (struct lh_entry *at = json_members(complete); at; at = at->next) {
        const char *key = lh_entry_k(at);
        if (json_object_object_get_ex(view->config, key, NULL) || text_is(key, "torch_dtype"))
            continue;
        problem(view->findings,
                "config.json has no %s, which MindIE needs for this family; `requant convert` and "
                "`quantize` add it with --engine mindie",
                key);
        break;
    }
    json_object_put(complete);
}

static bool drops_bias(json_object *config, const char *tensor)
{
    return (ends_with(tensor, "_proj.bias") &&
            config_is_family(config, LIST("llama", "mistral", "ernie4_5_moe"))) ||
           (ends_with(tensor, ".o_proj.bias") && config_is_family(config, LIST("qwen3")));
}

/* `stated` is the config's word for a part of the model whose linears have the schemes `in_use`. */
static void check_part(const struct folder_view *view, const char *part, const char *key,
                       const char *stated, unsigned in_use)
{
    if (in_use & (in_use - 1)) {
        problem(view->findings,
                "the %s layers have more than one scheme, which MindIE cannot mix; give them one "
                "(--scheme, --layer), --skip some, or use --engine vllm-ascend",
                part);
        return;
    }
    const char *wanted = in_use ? ascend_config_type(first_scheme_in(in_use)) : stated;
    if (stated && !matches_any(stated, LIST(wanted, "w8a8_mix", "w8a8_pdmix", "w8a8s")))
        problem(view->findings,
                "MindIE takes the %s layers to be %s, and they are %s; set \"%s\" in config.json",
                part, stated, wanted, key);
}

/* Whether MindIE feeds this DeepSeek weight to a kernel that it chooses for the whole model. */
static bool meets_int8_kernel(json_object *config, const char *weight)
{
    if (experts_prefix(weight))
        return text_is(json_string(config, "quantize"), "w8a8_dynamic");
    return matches_any(weight, LIST("*.q_[ab]_proj.*", "*.kv_a_proj_with_mqa.*")) &&
           text_is(json_string(config, "mla_quantize"), "w8a8") &&
           config_dtype(config) == DTYPE_F16 && json_integer(config, "hidden_size", 0) == 7168;
}

/* The MTP layer is taken to be float unless "mtp_quantize" is set. */
static void check_deepseek_linears(const struct folder_view *view)
{
    bool has_key = json_member(view->config, "mtp_quantize");
    bool joins_codes = !text_is(json_string(view->config, "mla_quantize"), "float");
    const char *unannounced = NULL, *left_float = NULL, *unjoinable = NULL;

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (!ends_with(tensor->name, ".weight"))
            continue;
        if (!has_key && is_mtp(tensor->name, view->config)) {
            unannounced = tensor->dtype == DTYPE_I8 ? tensor->name : unannounced;
        } else if (tensor->dtype != DTYPE_I8) {
            if (joins_codes && is_joined_as_int8(view->config, module_of(tensor->name).text))
                unjoinable = tensor->name;
            else if (meets_int8_kernel(view->config, tensor->name))
                left_float = tensor->name;
        }
    }
    if (unjoinable)
        problem(
            view->findings,
            "%s is float, and MindIE crashes as it joins q_a_proj and kv_a_proj_with_mqa unless "
            "they are INT8 in every layer; use no --skip for them, or --engine vllm-ascend",
            unjoinable);
    if (unannounced)
        problem(view->findings,
                "%s is INT8, but MindIE takes the prediction layer to be float; set "
                "\"mtp_quantize\" in config.json",
                unannounced);
    if (left_float)
        doubt(view->findings,
              "%s is float, which is unconfirmed in MindIE: it picks INT8 kernels for all such "
              "layers. Quantize it, or if it is in the prediction layer, --skip all of that",
              left_float);
}

static void check_float_linears(const struct folder_view *view)
{
    struct name_list quantized = { 0 };

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (tensor->dtype == DTYPE_I8 && ends_with(tensor->name, ".weight") &&
            needs_float(view->config, tensor->name))
            name_list_add(&quantized, tensor->name);
    }
    if (quantized.count)
        problem(view->findings,
                "MindIE takes no scales for this family's shared expert, and would give wrong "
                "results: %s; use --engine vllm-ascend, or `requant quantize --engine mindie` with "
                "no --layer for them",
                quantized.text);
}

/* It takes the experts of an MTP layer to be like the model's other MLPs. */
static void check_w4a8_experts(const struct folder_view *view, struct scheme_use use)
{
    const char *stated = json_string(view->config, "moe_quantize");

    check_part(view, "routed experts'", "moe_quantize",
               stated ? stated : json_string(view->config, "quantize"), use.in_experts);
    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const char *name = view->stored->tensors.items[i].name;
        if (ends_with(name, ".scale_bias") && is_mtp(name, view->config)) {
            problem(view->findings,
                    "%s is W4A8, which MindIE does not load in the prediction layer; use --layer "
                    "to make it w8a8",
                    module_of(name).text);
            return;
        }
    }
}

static void check_schemes(const struct folder_view *view, struct scheme_use use)
{
    json_object *config = view->config;
    const char *key = attention_key(config), *stated = json_string(config, "quantize");

    check_float_linears(view);
    if (has_w4a8(view))
        check_w4a8_experts(view, use);
    if (!stated && config_is_family(config, LIST("qwen[23]_moe")))
        problem(view->findings,
                "config.json has no \"quantize\", the only place where MindIE finds "
                "this family's scheme; add it");
    else if (!stated)
        doubt(view->findings, "config.json has no \"quantize\", without which only a recent MindIE "
                              "finds the scheme; add it");
    if (!key) {
        check_part(view, "quantized", "quantize", stated, use.elsewhere | use.in_attention);
        return;
    }
    const char *of_attention = json_string(config, key);
    if (!of_attention)
        of_attention =
            text_is(stated, "w8a8_dynamic") && assumes_static_attention(config) ? "w8a8" : stated;
    if (text_is(key, "mla_quantize"))
        check_deepseek_linears(view);
    check_part(view, "MLP", "quantize", stated, use.elsewhere);
    check_part(view, "attention", key, of_attention, use.in_attention);
}

static void check_names(const struct folder_view *view)
{
    struct name_list dropped = { 0 }, misnamed = { 0 };
    bool is_mixtral = config_is_family(view->config, LIST("mixtral"));

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const char *name = view->stored->tensors.items[i].name;
        /* A static linear has its bias inside quant_bias. */
        if (drops_bias(view->config, name) &&
            !shards_find(view->stored, module_of(name).text, ".quant_bias"))
            name_list_add(&dropped, name);
        if (tensor_name(name, &view->findings->arena) != name ||
            (is_mixtral && strstr(name, ".mlp.")))
            name_list_add(&misnamed, name);
    }
    if (dropped.count)
        problem(
            view->findings,
            "MindIE loads no bias in these layers of this family, and would give wrong results: "
            "%s; use --engine vllm-ascend, or make those layers static with `requant quantize "
            "--scheme w8a8-static --layer PATTERN=w8a8-static`",
            dropped.text);
    if (misnamed.count)
        problem(
            view->findings,
            "MindIE needs the release's names, not those of transformers 5: %s; use a copy that "
            "was saved with save_original_format=True",
            misnamed.text);
}

static void check_tensors(const struct folder_view *view, struct scheme_use use)
{
    if (!view->config || view->dialect->format == FORMAT_COMPRESSED_TENSORS)
        return;
    const char *rope_key = unknown_rope_key(view->config);

    if (!json_string(view->config, "torch_dtype"))
        problem(view->findings,
                "config.json has no torch_dtype, the only spelling that MindIE reads; add it");
    if (lacks_version(view->config))
        findings_add(view->findings,
                     view->target->is_engine_implied ? FINDING_DOUBT : FINDING_PROBLEM,
                     "config.json has no transformers_version, and MindIE fails on Qwen "
                     "without one; add that of the model's release");
    if (lacks_mrope_section(view->config))
        problem(view->findings,
                "config.json has no text_config.rope_scaling, which MindIE needs for this family; "
                "`requant convert` and `quantize` add it with --engine mindie");
    if (rope_key)
        doubt(view->findings,
              "config.json has rope_scaling.%s, and for most families MindIE fails on a key that "
              "it does not know there; remove it if the model can do without",
              rope_key);
    check_config_is_complete(view);
    check_names(view);
    if (view->dialect->format)
        check_schemes(view, use);
}

/* ---- Checks of the files ---- */

#define PATH_CHARACTERS "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_./-"
#define MAX_JSON_BYTES (100 * MIB)
enum { MAX_ENTRIES = 1024, WIDEST_CONFIG_MODE = 0640 };

static void check_path(const char *folder, const struct target *target, struct findings *findings)
{
    struct arena arena = { 0 };
    const char *existing = nearest_existing(folder, &arena);
    const char *rest = folder + (starts_with(folder, existing) ? strlen(existing) : 0);
    char resolved[PATH_MAX];
    const char *path =
        arena_printf(&arena, "%s%s%s", realpath(existing, resolved) ? resolved : existing,
                     *rest && *rest != '/' ? "/" : "", rest);

    /* A user who has not named MindIE may have another server, or may move the folder. */
    if (path[strspn(path, PATH_CHARACTERS)])
        findings_add(findings, target->is_engine_implied ? FINDING_DOUBT : FINDING_PROBLEM,
                     "%s: MindIE refuses a path with characters other than 0-9, A-Z, a-z and _./- "
                     "; use another folder name",
                     path);
    arena_free(&arena);
}

static void check_folder(const char *path, size_t count, const struct target *target,
                         struct findings *findings)
{
    if (path)
        check_path(path, target, findings);
    if (count > MAX_ENTRIES)
        problem(findings,
                "the folder has %zu entries, and MindIE lists at most %d; use a larger "
                "--max-shard-size",
                count, MAX_ENTRIES);
}

static void check_size(const char *name, uint64_t size, struct findings *findings)
{
    if (ends_with(name, ".json") && size > MAX_JSON_BYTES)
        problem(findings, "%s is %s, and MindIE reads at most 100 MiB of JSON; use another engine",
                name, size_text(size).text);
}

static void check_mode(const char *path, struct findings *findings)
{
    bool is_config = text_is(last_part(path, '/'), CONFIG_NAME);
    struct stat status;

    if (is_config && lstat(path, &status) == 0 && S_ISLNK(status.st_mode))
        problem(findings, "%s is a link, which the MindIE service refuses; replace it with a copy",
                path);
    if (stat(path, &status))
        return;
    unsigned mode = status.st_mode & 0777;
    if (is_config && (mode & ~WIDEST_CONFIG_MODE))
        problem(findings, "%s has mode %o, and the MindIE service allows at most 640; chmod 640 it",
                path, mode);
    else if (mode & S_IWOTH)
        problem(findings, "%s has mode %o, and MindIE refuses what anyone may write; chmod o-w it",
                path, mode);
    check_size(path, status.st_size, findings);
}

/* ---- The row ---- */

/* moe_tp follows tp unless it is set, and moe_tp x moe_ep must be the world size. */
static void print_parallelism(FILE *out, const struct launch *launch)
{
    struct parallelism split = launch->parallelism;
    unsigned devices = devices_of(split);

    if (devices > 1)
        fprintf(out, ", worldSize to %u", devices);
    if (split.data > 1)
        fprintf(out, ", dp to %u, tp to %u", split.data, split.tensor);
    if (split.has_expert_parallel)
        fprintf(out, ", moe_ep to %u, moe_tp to 1", devices);
    else if (split.data > 1)
        fprintf(out, ", moe_tp to %u", devices);
}

static void print_command(FILE *out, const struct target *target, const struct launch *launch)
{
    (void)target;
    fprintf(out, "MindIE: set modelWeightPath to %s", launch->path);
    print_parallelism(out, launch);
    if (config_is_family(launch->traits.config, LIST("kimi*")))
        fputs(", trustRemoteCode to true", out);
    fprintf(out, ", and leave torch_dtype at %s", torch_dtype_name(launch->dtype));
}

static const char *compress_command(const char *from, const char *to, unsigned devices,
                                    struct arena *arena)
{
    return arena_printf(
        arena,
        "torchrun --nproc_per_node %u -m examples.convert.model_slim.sparse_compressor "
        "--model_path %s --save_directory %s",
        devices, from, to);
}

const struct server mindie_server = {
    .name = "mindie",
    .title = "MindIE",
    .format = FORMAT_ASCEND,
    .families = families,
    .stand_in = ENGINE_VLLM_ASCEND,
    .memory_percent = 80, /* NPU_MEMORY_FRACTION */
    .tensor_parallel_chips = BIT(CHIP_310P) | BIT(CHIP_910A),
    .print_command = print_command,
    .compress_command = compress_command,
    .may_fuse_with_float = true, /* in its ATB loader alone */
    .needs_static = needs_static,
    .needs_float = needs_float,
    .drafts_from_unnormed_states = true,
    .f16_families = LIST("mixtral"),
    .needs_split_experts = needs_split_experts,
    .refuses_quantized_stacks = true,
    .tensor_name = tensor_name,
    .edit_config = edit_config,
    .state_schemes = state_schemes,
    .umask = 027, /* its service demands at most 640 of files and 750 of folders */
    .opens_every_shard = true,
    .why_unloadable = why_unloadable,
    .check_tensors = check_tensors,
    .check_folder = check_folder,
    .check_size = check_size,
    .check_mode = check_mode,
};
