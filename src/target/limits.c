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
      .formats = COMPRESSED, .features = HAS_DYNAMIC_EXPERTS, .beside = STATIC | W8A16 | FP8 },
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
    { "asymmetric static INT8 and W8A16 are unconfirmed on ROCm", .chips = AMD_CHIPS,
      .features = STATIC | W8A16, .is_doubt = true },
};

unsigned model_features(json_object *config, enum dtype dtype)
{
    static const unsigned of_dtype[DTYPE_COUNT] = {
        [DTYPE_BF16] = HAS_BF16, [DTYPE_F16] = HAS_F16, [DTYPE_F32] = HAS_F32
    };
    bool has_mla = json_member(config_of_text_model(config), "kv_lora_rank") ||
                   config_is_family(config, LIST("deepseek_v*"));

    return of_dtype[dtype] | (has_mla ? HAS_MLA : 0);
}

/* Servers have kernels for one symmetric scale a row, and for inputs with the weights' codes. */
static unsigned scheme_feature(const struct scheme *scheme)
{
    const struct encoding *weights = &scheme->weights, *inputs = &scheme->inputs;

    if (weights->block.rows != 1 || weights->block.cols || weights->has_zero || inputs->block.cols)
        return 0;
    if (weights->code == CODE_INT8 && inputs->code == CODE_INT8)
        return is_static(scheme) ? STATIC : DYNAMIC;
    if (weights->code == CODE_INT8 && inputs->code == CODE_FLOAT)
        return W8A16;
    return weights->code == CODE_E4M3 && inputs->code == CODE_E4M3 && !is_static(scheme) ? FP8 : 0;
}

unsigned linear_features(const struct scheme *scheme, bool is_expert, bool is_attention)
{
    unsigned feature = scheme ? scheme_feature(scheme) : 0;

    if (feature == W8A16)
        return W8A16 | (is_expert ? HAS_W8A16_EXPERTS : 0) |
               (is_attention ? HAS_W8A16_ATTENTION : 0);
    if (feature == STATIC)
        return STATIC | (is_expert ? HAS_STATIC_EXPERTS : 0);
    if (feature == DYNAMIC)
        return DYNAMIC | (is_expert ? HAS_DYNAMIC_EXPERTS : 0) |
               (is_attention ? HAS_DYNAMIC_ATTENTION : 0);
    return feature;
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

/* To a model with that scheme. Any problem outweighs all doubts. */
static size_t objections(const struct target *target, struct folder_traits traits,
                         const struct scheme *scheme)
{
    size_t weight = 0;

    traits.features |= linear_features(scheme, false, true);
    for (const struct limit *limit = limits; limit < limits + COUNT_OF(limits); limit++)
        if (applies(limit, target, traits))
            weight += limit->is_doubt ? 1 : COUNT_OF(limits);
    return weight;
}

const struct scheme *target_best_scheme(const struct target *target, struct folder_traits traits,
                                        const struct scheme *preferred, bool may_be_static)
{
    const struct scheme *best = preferred;
    unsigned candidates =
        DYNAMIC | (may_be_static ? STATIC : 0) | (is_ascend_format(traits.format) ? 0 : FP8);

    for (const struct scheme *scheme = schemes; scheme->name; scheme++)
        if ((scheme_feature(scheme) & candidates) &&
            objections(target, traits, scheme) < objections(target, traits, best))
            best = scheme;
    return best;
}
