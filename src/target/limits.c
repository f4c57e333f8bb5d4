/* What each server and device cannot load, or is not known to. docs/devices.md says how we know. */
#include "src/target/target.h"

enum {
    VLLM = BIT(ENGINE_VLLM),
    SGLANG = BIT(ENGINE_SGLANG),
    VLLM_ASCEND = BIT(ENGINE_VLLM_ASCEND),
    MINDIE = BIT(ENGINE_MINDIE),

    OTHER_CHIPS = (BIT(CHIP_COUNT) - 1) & ~(ASCEND_CHIPS | BIT(CHIP_NONE)),

    COMPRESSED = BIT(FORMAT_COMPRESSED_TENSORS),
    LEGACY = BIT(FORMAT_ASCEND_LEGACY),
    ASCEND = BIT(FORMAT_ASCEND) | LEGACY,

    DYNAMIC = HAS_DYNAMIC_W8A8,
    STATIC = HAS_STATIC_W8A8,
    W8A16 = HAS_W8A16,
    FP8 = HAS_FP8,
    W8A8 = DYNAMIC | STATIC,
    W4A8 = HAS_W4A8,
    W4A16 = HAS_W4A16,
    CACHE = HAS_INT8_CACHE | HAS_FP8_CACHE,

    OLD_ASCEND = BIT(CHIP_310P) | BIT(CHIP_910A),
};

/* A limit applies if each of its sets, where it has one, holds the folder's or the target's own. */
static const struct limit {
    const char *cause, *remedy; /* a doubt may have no remedy */
    unsigned engines, chips, formats, features;
    unsigned beside;             /* a second set of features */
    bool is_doubt;               /* unconfirmed, rather than known to fail */
    const char *const *families; /* globs for model_type */
} limits[] = {
    { "this engine runs only on Ascend", "use --engine vllm", .engines = MINDIE | VLLM_ASCEND,
      .chips = OTHER_CHIPS },
    { "the 910A has no vllm-ascend or SGLang", "use --engine mindie",
      .engines = VLLM_ASCEND | SGLANG, .chips = BIT(CHIP_910A) },
    { "MLA does not run on the 310P", "use a 910B or a 910C", .engines = VLLM_ASCEND,
      .chips = BIT(CHIP_310P), .features = HAS_MLA },
    { "MindIE lists this family as unsupported on the 310P", "use a 910B or a 910C",
      .engines = MINDIE, .chips = BIT(CHIP_310P),
      .families = LIST("deepseek*", "kimi_k2", "glm4_moe") },
    { "on the 310P vllm-ascend runs experts only with SiLU, and attention without sinks",
      "use a 910B or a 910C", .engines = VLLM_ASCEND, .chips = BIT(CHIP_310P),
      .families = LIST("gpt_oss") },

    /* Dtypes */
    { "the device has no BF16", "use --dtype fp16", .chips = WITHOUT_BF16, .features = HAS_BF16 },
    { "MindIE takes only BF16 and FP16 models", "use one of those for --dtype", .engines = MINDIE,
      .features = HAS_F32 },
    { "vLLM refuses FP16 for this family, which overflows it",
      "use --dtype bf16 or, where the device has none, `requant convert --dtype fp32`",
      .engines = VLLM | VLLM_ASCEND, .features = HAS_F16,
      .families = LIST("gemma2", "gemma3", "gemma3_text", "shieldgemma2", "glm4") },

    /* Formats */
    { "MindIE does not read compressed-tensors", "use --format ascend", .engines = MINDIE,
      .formats = COMPRESSED },
    { "vLLM reads the Ascend formats only with its plug-in",
      "use --format compressed-tensors, or --engine vllm-ascend", .engines = VLLM,
      .formats = ASCEND },
    { "SGLang reads the Ascend format only on Ascend", "use --format compressed-tensors",
      .engines = SGLANG, .chips = OTHER_CHIPS, .formats = ASCEND },
    { "only MindIE reads the legacy layout", "use --format ascend", .engines = VLLM_ASCEND | SGLANG,
      .formats = LEGACY },
    { "on the 310P only the Ascend format is read", "use --format ascend",
      .engines = VLLM_ASCEND | SGLANG, .chips = BIT(CHIP_310P), .formats = COMPRESSED },
    { "on Ascend this engine has no static or W8A16 compressed-tensors",
      "use --format ascend, or --scheme w8a8", .engines = VLLM_ASCEND, .formats = COMPRESSED,
      .features = STATIC | W8A16 },
    { "on Ascend SGLang has no static compressed-tensors", "use --format ascend, or --scheme w8a8",
      .engines = SGLANG, .chips = ASCEND_CHIPS, .formats = COMPRESSED, .features = STATIC },

    /* Schemes */
    { "Ascend devices before the 950 have no FP8", "use --scheme w8a8",
      .engines = MINDIE | VLLM_ASCEND, .features = FP8 },
    { "the device has no FP8", "use --scheme w8a8", .engines = VLLM | SGLANG,
      .chips = ASCEND_CHIPS | (HYGON_CHIPS & ~BIT(CHIP_BW1100)) | BIT(CHIP_CDNA2),
      .features = FP8 },
    { "vLLM has no 8-bit kernels for the device", "use `requant convert --dtype fp16`",
      .chips = BIT(CHIP_VOLTA), .features = W8A8 | W8A16 | FP8 },
    { "the device has no INT8 matrix product in vLLM", "use --scheme fp8",
      .chips = BIT(CHIP_BLACKWELL), .features = W8A8 },
    { "SGLang has no INT8 matrix product on ROCm", "use --engine vllm, or on an MI300 --scheme fp8",
      .engines = SGLANG, .chips = AMD_CHIPS, .features = W8A8 },
    { "the 910A has kernels only for static W8A8, which routed experts cannot be",
      "use `requant convert` for FP16, or for a dense model that can be calibrated --scheme "
      "w8a8-static",
      .chips = BIT(CHIP_910A), .features = DYNAMIC | W8A16 },
    { "dynamic W8A8 takes no float bias on the 310P, and some layers have one",
      "use `requant convert` for FP16, --skip those layers, or for a model that can be calibrated "
      "--scheme w8a8-static",
      .chips = BIT(CHIP_310P), .features = HAS_DYNAMIC_BIAS },
    { "there is no W8A16 on the 310P", "use --scheme w8a8-static", .engines = MINDIE | VLLM_ASCEND,
      .chips = BIT(CHIP_310P), .features = W8A16 },
    { "MindIE has W8A16 only on the Atlas 800I A2 (910B)", "use --scheme w8a8", .engines = MINDIE,
      .chips = BIT(CHIP_910C), .features = W8A16 },
    { "MindIE has no W8A16 for this family", "use --scheme w8a8", .engines = MINDIE,
      .features = W8A16, .families = LIST("deepseek_v*", "kimi_k2") },
    { "Hygon's INT8 kernels take no input_zero_point",
      "use `requant quantize` with this --device, which writes symmetric scales",
      .chips = HYGON_CHIPS, .features = HAS_INPUT_ZERO_POINTS },

    { "W8A8S is only for the compressor of the 310P", "use --scheme w8a8-static",
      .chips = OTHER_CHIPS | (ASCEND_CHIPS & ~BIT(CHIP_310P)), .features = HAS_W8A8S },
    { "only MindIE and vllm-ascend have W8A8S, in the Ascend format", "use --engine mindie",
      .engines = SGLANG, .features = HAS_W8A8S },

    /* 4 bits */
    { "the device has no 4-bit kernels", "use 8 bits, with no --scheme", .chips = OLD_ASCEND,
      .features = W4A8 | W4A16 },
    { "vLLM has no 4-bit kernels for the device", "use `requant convert --dtype fp16`",
      .chips = BIT(CHIP_VOLTA), .features = W4A16 },
    { "the legacy layout has no packed 4-bit weights", "use --format ascend", .formats = LEGACY,
      .features = W4A8 | W4A16 },
    { "the servers' releases do not agree on how to store W4A8 outside routed experts",
      "use --scheme w4a16 or w8a8 for those layers", .features = HAS_DENSE_W4A8 },
    { "the device has no kernel for W4A8 experts", "use --scheme w4a16",
      .chips = OTHER_CHIPS & ~NEW_HYGON, .features = W4A8 },
    { "vllm-ascend refuses packed W4A8 in compressed-tensors", "use --format ascend",
      .engines = VLLM_ASCEND, .formats = COMPRESSED, .features = W4A8 },
    { "on Ascend SGLang has no packed W4A8 in compressed-tensors", "use --format ascend",
      .engines = SGLANG, .chips = ASCEND_CHIPS, .formats = COMPRESSED, .features = W4A8 },
    { "only MindIE reads W4A16 in the Ascend format", "use --format compressed-tensors",
      .engines = VLLM_ASCEND | SGLANG, .formats = ASCEND, .features = W4A16 },
    { "MindIE has no W4A16 experts", "use --engine vllm-ascend", .engines = MINDIE,
      .features = HAS_W4A16_EXPERTS },
    { "MindIE has no groups of 32", "use --group-size 64 or 128", .engines = MINDIE,
      .features = HAS_GROUPS_OF_32 },
    { "vllm-ascend has W4A16 only for routed experts",
      "use --scheme w8a8, or for a dense model that MindIE has, --engine mindie",
      .engines = VLLM_ASCEND, .formats = COMPRESSED, .features = HAS_DENSE_W4A16 },
    { "on Ascend SGLang has W4A16 only for routed experts",
      "use --scheme w8a8, or for a dense model that MindIE has, --engine mindie", .engines = SGLANG,
      .chips = ASCEND_CHIPS, .formats = COMPRESSED, .features = HAS_DENSE_W4A16 },
    { "vllm-ascend takes every group to be of 32, whatever the config says", "use --group-size 32",
      .engines = VLLM_ASCEND, .formats = COMPRESSED, .features = HAS_WIDER_GROUPS },

    /* The KV cache */
    { "vllm-ascend reads W4A16 and an INT8 cache only in different formats",
      "use --scheme w4a8, or no --kv-cache", .engines = VLLM_ASCEND, .features = CACHE,
      .beside = W4A16 },
    { "requant has no quantized cache for latent attention, whose cache is small already",
      "use no --kv-cache", .features = CACHE, .beside = HAS_MLA },
    { "the device has no quantized KV cache", "use no --kv-cache",
      .chips = OLD_ASCEND | BIT(CHIP_VOLTA), .features = CACHE },
    { "vLLM and SGLang have no INT8 cache in compressed-tensors",
      "use --kv-cache fp8, or on Ascend --format ascend", .formats = COMPRESSED,
      .features = HAS_INT8_CACHE },
    { "SGLang does not read the scales of an INT8 cache", "use --engine vllm-ascend",
      .engines = SGLANG, .formats = ASCEND, .features = HAS_INT8_CACHE },
    { "the Ascend formats have no FP8 cache", "use --kv-cache int8", .formats = ASCEND,
      .features = HAS_FP8_CACHE },
    { "Ascend devices before the 950 have no FP8 cache", "use --kv-cache int8 and --format ascend",
      .engines = VLLM_ASCEND, .formats = COMPRESSED, .features = HAS_FP8_CACHE },
    { "the device has no FP8 cache", "use --engine vllm-ascend and --kv-cache int8",
      .engines = SGLANG, .chips = ASCEND_CHIPS, .formats = COMPRESSED, .features = HAS_FP8_CACHE },
    { "with an INT8 cache vllm-ascend ignores the sliding window and attention sinks, and would "
      "give wrong results",
      "use no --kv-cache", .formats = ASCEND, .features = CACHE, .beside = HAS_SLIDING_WINDOW },

    /* Kinds of linear */
    { "routed experts cannot be static in any server", "leave them w8a8",
      .features = HAS_STATIC_EXPERTS },
    { "this engine has no W8A16 experts", "use --scheme w8a8", .engines = VLLM_ASCEND | SGLANG,
      .formats = ASCEND, .features = HAS_W8A16_EXPERTS },
    { "vLLM takes per-channel W8A16 experts only in its Marlin kernels, which this device lacks",
      "use --scheme w8a8", .engines = VLLM, .chips = HYGON_CHIPS | AMD_CHIPS,
      .features = HAS_W8A16_EXPERTS },
    { "on a GPU SGLang loads INT8 experts only if all quantized layers are dynamic W8A8",
      "use --scheme w8a8 and no --layer", .engines = SGLANG, .chips = OTHER_CHIPS | BIT(CHIP_NONE),
      .formats = COMPRESSED, .features = HAS_DYNAMIC_EXPERTS,
      .beside = STATIC | W8A16 | FP8 | W4A16 },
    { "Ascend servers need kv_b_proj in float", "quantize the model again without it",
      .engines = MINDIE | VLLM_ASCEND, .features = HAS_QUANTIZED_KV_B },
    { "MindIE gives this family's attention the scheme of its experts, which cannot be static",
      "use --scheme w8a8, or --engine vllm-ascend", .engines = MINDIE, .features = STATIC,
      .families = LIST("mixtral") },
    { "MindIE takes this family's attention only as static W8A8 or float",
      "use --scheme w8a8-static, --skip '*.self_attn.*', or --engine vllm-ascend",
      .engines = MINDIE, .features = HAS_DYNAMIC_ATTENTION | HAS_W8A16_ATTENTION,
      .families = LIST("glm4_moe", "qwen3_vl_moe") },

    /* Doubts */
    { "vllm-ascend does not list this family for the 310P, where it has no sliding window and runs "
      "experts only with SiLU",
      .engines = VLLM_ASCEND, .chips = BIT(CHIP_310P), .families = LIST("gemma4*"),
      .is_doubt = true },
    { "vLLM's own kernels for this family's sparse attention need Hopper or Blackwell, so expect "
      "it to fail",
      .engines = VLLM, .chips = BIT(CHIP_VOLTA) | BIT(CHIP_TURING) | BIT(CHIP_AMPERE),
      .families = LIST("deepseek_v32", "glm_moe_dsa"), .is_doubt = true },
    { "MindIE lists ERNIE-4.5-300B as unsupported on the 310P, and smaller ones not at all",
      .engines = MINDIE, .chips = BIT(CHIP_310P), .families = LIST("ernie*moe"), .is_doubt = true },
    { "the 910A's kernel wants deq_scale in F32, which MindIE 3.0 makes for Llama but not for "
      "dense Qwen2 and Qwen3, so expect it to fail",
      "use FP16 (`requant convert`)", .engines = MINDIE, .chips = BIT(CHIP_910A),
      .features = STATIC, .families = LIST("qwen2", "qwen3"), .is_doubt = true },
    { "dynamic W8A8 is unconfirmed under MindIE on the 310P",
      "static layers, and FP16 (`requant convert`), are supported", .engines = MINDIE,
      .chips = BIT(CHIP_310P), .features = DYNAMIC, .is_doubt = true },
    { "vllm-ascend notes an open accuracy problem with dynamic W8A8 on the 310P",
      "static layers avoid it", .engines = VLLM_ASCEND, .chips = BIT(CHIP_310P),
      .features = DYNAMIC, .is_doubt = true },
    { "vllm-ascend's kernel for this family's linear attention refuses F32", "use --dtype bf16",
      .engines = VLLM_ASCEND, .chips = BIT(CHIP_910B) | BIT(CHIP_910C), .features = HAS_F32,
      .families = LIST("qwen3_next", "qwen3_5*"), .is_doubt = true },
    { "W8A16 needs MindIE's ATB backend, where W8A16 experts are unconfirmed: its newer loader "
      "takes the codes for floats. --scheme w8a8 suits both",
      .engines = MINDIE, .features = W8A16, .is_doubt = true },
    { "SGLang on Ascend declares these tensors, but loading them is unconfirmed", .engines = SGLANG,
      .chips = ASCEND_CHIPS | BIT(CHIP_NONE), .formats = BIT(FORMAT_ASCEND), .is_doubt = true },
    { "SGLang ignores static input scales, and scales each token as it runs",
      "--scheme w8a8 is made for that", .engines = SGLANG, .formats = COMPRESSED,
      .features = STATIC, .is_doubt = true },
    { "Hygon documents only dynamic W8A8, so this scheme is unconfirmed there",
      .chips = HYGON_CHIPS, .features = STATIC | W8A16, .is_doubt = true },
    { "BF16 and INT8 are unconfirmed on the device", "FP16 is the safe choice",
      .chips = BIT(CHIP_HYGON_EARLY), .features = HAS_BF16 | DYNAMIC, .is_doubt = true },
    { "the device has no FP8 arithmetic, so at best the weights are widened as it runs",
      "--scheme w8a8 is faster", .chips = BIT(CHIP_TURING) | BIT(CHIP_AMPERE), .features = FP8,
      .is_doubt = true },
    { "asymmetric static INT8, W8A16 and W4A16 are unconfirmed on ROCm", .chips = AMD_CHIPS,
      .features = STATIC | W8A16 | W4A16, .is_doubt = true },
    { "W8A8S is unconfirmed: nobody has run Huawei's compressor on requant's output",
      .features = HAS_W8A8S, .is_doubt = true },
    { "only Hygon's servers load packed W4A8 experts", "for Ascend, add --device",
      .engines = BIT(ENGINE_NONE) | VLLM | SGLANG, .chips = BIT(CHIP_NONE), .formats = COMPRESSED,
      .features = W4A8, .is_doubt = true },
    { "packed W4A8 needs a recent release of Hygon's servers, and their vLLM takes it only for "
      "some families",
      "SGLang 0.5.22 has it", .chips = NEW_HYGON, .features = W4A8, .is_doubt = true },
    { "W4A16 needs MindIE's ATB backend, and its list of models does not say which have it",
      .engines = MINDIE, .features = W4A16, .is_doubt = true },
    { "W4A16 is unconfirmed on the device", .chips = HYGON_CHIPS & ~BIT(CHIP_BW1100),
      .features = W4A16, .is_doubt = true },
    { "Hygon documents W4A16 only for routed experts", .chips = BIT(CHIP_BW1100),
      .features = HAS_DENSE_W4A16, .is_doubt = true },
    { "Hygon documents W4A16 only in groups of 32", .chips = BIT(CHIP_BW1100),
      .features = HAS_WIDER_GROUPS, .is_doubt = true },
    { "on Ascend, only groups of 32 are known to run", .engines = SGLANG, .chips = ASCEND_CHIPS,
      .formats = COMPRESSED, .features = HAS_WIDER_GROUPS, .is_doubt = true },
    { "not every attention backend has an FP8 cache on the device",
      .chips = BIT(CHIP_TURING) | BIT(CHIP_AMPERE) | BIT(CHIP_CDNA2) | HYGON_CHIPS,
      .features = HAS_FP8_CACHE, .is_doubt = true },
};

/* Qwen's configs give a size even if no layer uses it. */
static bool has_window(json_object *config)
{
    json_object *text = config_of_text_model(config);

    return json_integer(text, "sliding_window", json_integer(text, "attention_chunk_size", 0)) >
               0 &&
           json_flag(text, "use_sliding_window", !config_is_family(text, LIST("qwen*")));
}

unsigned model_features(json_object *config, enum dtype dtype)
{
    static const unsigned of_dtype[DTYPE_COUNT] = {
        [DTYPE_BF16] = HAS_BF16, [DTYPE_F16] = HAS_F16, [DTYPE_F32] = HAS_F32
    };
    bool has_mla = json_member(config_of_text_model(config), "kv_lora_rank") ||
                   config_is_family(config, LIST("deepseek_v*"));

    return of_dtype[dtype] | (has_mla ? HAS_MLA : 0) |
           (has_window(config) ? HAS_SLIDING_WINDOW : 0);
}

unsigned scheme_features(const struct scheme *scheme)
{
    static const struct {
        const char *scheme;
        unsigned features;
    } known[] = {
        { "w8a8", DYNAMIC },
        { "w8a8-static", STATIC },
        { "w8a16", W8A16 },
        { "fp8", FP8 },
        { "w4a8", W4A8 },
        { "w4a16", W4A16 },
        { "w8a8s", STATIC | HAS_W8A8S },
    };

    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (text_is(known[i].scheme, scheme_name(scheme)))
            return known[i].features;
    return 0;
}

unsigned group_features(uint64_t size)
{
    return size == 32 ? HAS_GROUPS_OF_32 : HAS_WIDER_GROUPS;
}

unsigned linear_features(const struct scheme *scheme, bool is_expert, bool is_attention)
{
    unsigned features = scheme_features(scheme);

    if (features & W8A16)
        return features | (is_expert ? HAS_W8A16_EXPERTS : 0) |
               (is_attention ? HAS_W8A16_ATTENTION : 0);
    if (features & STATIC)
        return features | (is_expert ? HAS_STATIC_EXPERTS : 0);
    if (features & DYNAMIC)
        return features | (is_expert ? HAS_DYNAMIC_EXPERTS : 0) |
               (is_attention ? HAS_DYNAMIC_ATTENTION : 0);
    if (features & W4A8)
        return features | (is_expert ? 0 : HAS_DENSE_W4A8);
    if (features & W4A16)
        return features | (is_expert ? HAS_W4A16_EXPERTS : HAS_DENSE_W4A16) |
               group_features(scheme->weights.block.cols);
    return features;
}

unsigned cache_features(enum code code)
{
    static const unsigned of_code[CODE_COUNT] = {
        [CODE_INT8] = HAS_INT8_CACHE, [CODE_E4M3] = HAS_FP8_CACHE
    };

    return of_code[code];
}

static bool is_in(unsigned set, unsigned members)
{
    return !set || (set & members);
}

static bool applies(const struct limit *limit, const struct target *target,
                    struct folder_traits traits)
{
    return is_in(limit->engines, BIT(target->engine)) &&
           is_in(limit->chips, BIT(chip_of(target))) && is_in(limit->formats, BIT(traits.format)) &&
           is_in(limit->features, traits.features) && is_in(limit->beside, traits.features) &&
           (!limit->families || config_is_family(traits.config, limit->families));
}

void target_check(const struct target *target, struct folder_traits traits,
                  struct findings *findings)
{
    const char *engine = target->engine ? server_of(target)->name : "any server";
    const char *on = target->device ? " on " : "",
               *device = target->device ? target->device->name : "";

    for (const struct limit *limit = limits; limit < limits + COUNT_OF(limits); limit++) {
        enum finding_kind kind = limit->is_doubt ? FINDING_DOUBT : FINDING_PROBLEM;
        if (!applies(limit, target, traits))
            continue;
        if (limit->remedy)
            findings_add(findings, kind, "for %s%s%s: %s; %s", engine, on, device, limit->cause,
                         limit->remedy);
        else
            findings_add(findings, kind, "for %s%s%s: %s", engine, on, device, limit->cause);
    }
    if (target->engine == ENGINE_MINDIE && server_lacks_family(target, traits.config))
        findings_add(findings, target->is_engine_implied ? FINDING_DOUBT : FINDING_PROBLEM,
                     "for mindie: MindIE 3.0 has no model for model_type %s; use --engine "
                     "vllm-ascend, on a 910B or a 910C",
                     config_model_type(traits.config));
}

const char *target_objection(const struct target *target, struct folder_traits traits,
                             enum finding_kind kind, struct arena *arena)
{
    struct findings findings = { 0 };
    const char *first = NULL;

    target_check(target, traits, &findings);
    if (findings.of[kind].count)
        first = arena_printf(arena, "%s", findings.of[kind].items[0].text);
    findings_free(&findings);
    return first;
}

size_t target_objections(const struct target *target, struct folder_traits traits)
{
    size_t weight = 0;

    for (const struct limit *limit = limits; limit < limits + COUNT_OF(limits); limit++)
        if (applies(limit, target, traits))
            weight += limit->is_doubt ? 1 : COUNT_OF(limits);
    return weight;
}

/* To a model with that scheme. */
static size_t objections(const struct target *target, struct folder_traits traits,
                         const struct scheme *scheme)
{
    traits.features |= linear_features(scheme, false, true);
    return target_objections(target, traits);
}

const struct scheme *target_best_scheme(const struct target *target, struct folder_traits traits,
                                        const struct scheme *preferred, bool may_be_static)
{
    const struct scheme *best = preferred;
    unsigned candidates =
        DYNAMIC | (may_be_static ? STATIC : 0) | (is_ascend_format(traits.format) ? 0 : FP8);

    for (const struct scheme *scheme = schemes; scheme->name; scheme++)
        if (!(scheme_features(scheme) & ~candidates) &&
            objections(target, traits, scheme) < objections(target, traits, best))
            best = scheme;
    return best;
}
