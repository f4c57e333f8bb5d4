/* What each server and device cannot load, or is not known to. docs/devices.md says how we know. */
#include "src/target/target.h"

#define BIT(number) (1u << (number))

enum {
    VLLM = BIT(ENGINE_VLLM),
    SGLANG = BIT(ENGINE_SGLANG),
    VLLM_ASCEND = BIT(ENGINE_VLLM_ASCEND),
    MINDIE = BIT(ENGINE_MINDIE),

    ASCEND_CHIPS = BIT(CHIP_310P) | BIT(CHIP_910A) | BIT(CHIP_910B),
    HYGON_CHIPS = BIT(CHIP_HYGON_EARLY) | BIT(CHIP_HYGON) | BIT(CHIP_HYGON_FP8),
    OTHER_CHIPS = (BIT(CHIP_CDNA3 + 1) - 1) & ~(ASCEND_CHIPS | BIT(CHIP_NONE)),
    WITHOUT_BF16 = BIT(CHIP_310P) | BIT(CHIP_910A) | BIT(CHIP_VOLTA) | BIT(CHIP_TURING),

    COMPRESSED = BIT(FORMAT_COMPRESSED_TENSORS),
    LEGACY = BIT(FORMAT_ASCEND_LEGACY),
    ASCEND = BIT(FORMAT_ASCEND) | LEGACY,

    DYNAMIC = BIT(SCHEME_W8A8),
    STATIC = BIT(SCHEME_W8A8_STATIC),
    W8A16 = BIT(SCHEME_W8A16),
    FP8 = BIT(SCHEME_FP8),
    W8A8 = DYNAMIC | STATIC,
};

/* A limit applies if each of its sets, where it has one, holds the folder's or the target's own. */
static const struct limit {
    const char *text;
    unsigned engines, chips, formats, features;
    bool is_doubt; /* unconfirmed, rather than known to fail */
} limits[] = {
    { "this engine runs only on Ascend; use --engine vllm", .engines = MINDIE | VLLM_ASCEND,
      .chips = OTHER_CHIPS },
    { "the 910A has no vllm-ascend or SGLang; use --engine mindie", .engines = VLLM_ASCEND | SGLANG,
      .chips = BIT(CHIP_910A) },
    { "the device has no BF16; use --dtype fp16", .chips = WITHOUT_BF16, .features = HAS_BF16 },
    { "MindIE takes only BF16 and FP16 models; use one of those for --dtype", .engines = MINDIE,
      .features = HAS_F32 },

    { "MindIE does not read compressed-tensors; use --format ascend", .engines = MINDIE,
      .formats = COMPRESSED },
    { "vLLM reads the Ascend formats only with its plug-in; use --format compressed-tensors, or "
      "--engine vllm-ascend",
      .engines = VLLM, .formats = ASCEND },
    { "SGLang reads the Ascend format only on Ascend; use --format compressed-tensors",
      .engines = SGLANG, .chips = OTHER_CHIPS, .formats = ASCEND },
    { "only MindIE reads the legacy layout; use --format ascend", .engines = VLLM_ASCEND | SGLANG,
      .formats = LEGACY },
    { "on the 310P only the Ascend format is read; use --format ascend",
      .engines = VLLM_ASCEND | SGLANG, .chips = BIT(CHIP_310P), .formats = COMPRESSED },
    { "vllm-ascend has no static or W8A16 compressed-tensors; use --format ascend, or --scheme "
      "w8a8",
      .engines = VLLM_ASCEND, .formats = COMPRESSED, .features = STATIC | W8A16 },

    { "Ascend devices before the 950 have no FP8; use --scheme w8a8",
      .engines = MINDIE | VLLM_ASCEND, .features = FP8 },
    { "the device has no FP8; use --scheme w8a8", .engines = VLLM | SGLANG,
      .chips = ASCEND_CHIPS | BIT(CHIP_HYGON_EARLY) | BIT(CHIP_HYGON) | BIT(CHIP_CDNA2),
      .features = FP8 },
    { "vLLM has no 8-bit kernels for the device; use `requant convert --dtype fp16`",
      .chips = BIT(CHIP_VOLTA), .features = W8A8 | W8A16 | FP8 },
    { "the device has no INT8 matrix product in vLLM; use --scheme fp8",
      .chips = BIT(CHIP_BLACKWELL), .features = W8A8 },
    { "vllm-ascend has no W8A16 on the 310P; use --scheme w8a8-static", .engines = VLLM_ASCEND,
      .chips = BIT(CHIP_310P), .features = W8A16 },

    { "routed experts cannot be static in any server; leave them w8a8",
      .features = HAS_STATIC_EXPERTS },
    { "this engine has no W8A16 experts; use --scheme w8a8", .engines = VLLM_ASCEND | SGLANG,
      .formats = ASCEND, .features = HAS_W8A16_EXPERTS },
    { "vLLM takes per-channel W8A16 experts only in its Marlin kernels, which this device lacks; "
      "use --scheme w8a8",
      .engines = VLLM, .chips = HYGON_CHIPS | BIT(CHIP_CDNA2) | BIT(CHIP_CDNA3),
      .features = HAS_W8A16_EXPERTS },
    { "Ascend servers need kv_b_proj in float; quantize the model again without it",
      .engines = MINDIE | VLLM_ASCEND, .features = HAS_QUANTIZED_KV_B },
    { "MindIE takes this family's attention only as static W8A8 or float; use --scheme "
      "w8a8-static, --skip '*.self_attn.*', or --engine vllm-ascend",
      .engines = MINDIE, .features = LACKS_STATIC_ATTENTION },

    { "plain INT8 under MindIE on the 310P is unconfirmed: Huawei's recipes for it use sparse "
      "W8A8SC, which needs the device to make, though one uses W8A8 on the 300I Duo. FP16 "
      "(`requant convert`) is the safe choice",
      .engines = MINDIE, .chips = BIT(CHIP_310P), .features = W8A8 | W8A16, .is_doubt = true },
    { "INT8 under MindIE on the 910A is unconfirmed: its source has a branch for static W8A8, and "
      "none that we know of for other schemes. FP16 (`requant convert`) is the safe choice",
      .engines = MINDIE, .chips = BIT(CHIP_910A), .features = W8A8 | W8A16, .is_doubt = true },
    { "vllm-ascend notes an open accuracy problem with dynamic W8A8 on the 310P; w8a8-static "
      "avoids it",
      .engines = VLLM_ASCEND, .chips = BIT(CHIP_310P), .features = DYNAMIC, .is_doubt = true },
    { "W8A16 needs MindIE's ATB backend, where W8A16 experts are unconfirmed: its newer loader "
      "takes the codes for floats. --scheme w8a8 suits both",
      .engines = MINDIE, .features = W8A16, .is_doubt = true },
    { "SGLang on Ascend declares these tensors, but loading them is unconfirmed", .engines = SGLANG,
      .chips = ASCEND_CHIPS | BIT(CHIP_NONE), .formats = BIT(FORMAT_ASCEND), .is_doubt = true },
    { "static INT8 compressed-tensors is unconfirmed in SGLang; --scheme w8a8 is what it documents",
      .engines = SGLANG, .formats = COMPRESSED, .features = STATIC, .is_doubt = true },
    { "Hygon documents only dynamic W8A8, so this scheme is unconfirmed there",
      .chips = HYGON_CHIPS, .features = STATIC | W8A16, .is_doubt = true },
    { "BF16 and INT8 are unconfirmed on the device; FP16 is the safe choice",
      .chips = BIT(CHIP_HYGON_EARLY), .features = HAS_BF16 | DYNAMIC, .is_doubt = true },
    { "the device has no FP8 arithmetic, so at best the weights are widened as it runs; --scheme "
      "w8a8 is faster",
      .chips = BIT(CHIP_TURING) | BIT(CHIP_AMPERE), .features = FP8, .is_doubt = true },
    { "asymmetric static INT8 and W8A16 are unconfirmed on ROCm",
      .chips = BIT(CHIP_CDNA2) | BIT(CHIP_CDNA3), .features = STATIC | W8A16, .is_doubt = true },
};

bool has_bf16(const struct target *target)
{
    return !(BIT(chip_of(target)) & WITHOUT_BF16);
}

static bool is_in(unsigned set, unsigned members)
{
    return !set || (set & members);
}

void target_check(const struct target *target, enum format format, unsigned features,
                  struct findings *findings)
{
    const char *engine = target->engine ? engine_names[target->engine] : "any server";

    for (const struct limit *limit = limits; limit < limits + COUNT_OF(limits); limit++)
        if (is_in(limit->engines, BIT(target->engine)) &&
            is_in(limit->chips, BIT(chip_of(target))) && is_in(limit->formats, BIT(format)) &&
            is_in(limit->features, features))
            findings_add(findings, limit->is_doubt ? FINDING_DOUBT : FINDING_PROBLEM,
                         "for %s%s%s: %s", engine, target->device ? " on " : "",
                         target->device ? target->device->name : "", limit->text);
}
