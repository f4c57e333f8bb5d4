/* What the output is for: a server, and a device to run it on. */
#pragma once

#include "formats/config.h"
#include "formats/dtype.h"
#include "formats/format.h"
#include "quant/scheme.h"
#include "src/target/findings.h"

enum engine {
    ENGINE_NONE,
    ENGINE_VLLM,
    ENGINE_SGLANG,
    ENGINE_VLLM_ASCEND,
    ENGINE_MINDIE,
    ENGINE_COUNT
};

/* As on the command line. */
extern const char *const engine_names[ENGINE_COUNT];

/* Devices that load and run the same things. */
enum chip {
    CHIP_NONE,
    CHIP_310P,
    CHIP_910A,
    CHIP_910B,
    CHIP_910C,
    CHIP_HYGON_EARLY,
    CHIP_K100_AI,
    CHIP_BW1000,
    CHIP_BW1100,
    CHIP_VOLTA,
    CHIP_TURING,
    CHIP_AMPERE,
    CHIP_HOPPER, /* and Ada */
    CHIP_BLACKWELL,
    CHIP_CDNA2,
    CHIP_CDNA3,
    CHIP_COUNT
};

/* Sets of chips. */
#define BIT(number) (1u << (number))
enum {
    ASCEND_CHIPS = BIT(CHIP_310P) | BIT(CHIP_910A) | BIT(CHIP_910B) | BIT(CHIP_910C),
    HYGON_CHIPS = BIT(CHIP_HYGON_EARLY) | BIT(CHIP_K100_AI) | BIT(CHIP_BW1000) | BIT(CHIP_BW1100),
    AMD_CHIPS = BIT(CHIP_CDNA2) | BIT(CHIP_CDNA3),
    WITHOUT_BF16 = BIT(CHIP_310P) | BIT(CHIP_910A) | BIT(CHIP_VOLTA) | BIT(CHIP_TURING),
};

struct device {
    const char *name;
    enum chip chip;
    double gib;          /* usable, on one chip; some come in other sizes too */
    const char *aliases; /* globs, in lower case and without punctuation, between spaces */
};

struct target {
    enum engine engine;
    const struct device *device;       /* or NULL */
    const struct ambiguity *ambiguity; /* of the name that it was given by; or NULL */
    bool is_engine_implied;            /* by the device or the format */
};

/* Takes a name as users type it, in any case. */
int target_set_device(struct target *target, const char *name, struct error *err);
void target_report_assumption(const struct target *target, struct reporter *reporter);

static inline enum chip chip_of(const struct target *target)
{
    return target->device ? target->device->chip : CHIP_NONE;
}

static inline uint64_t device_bytes(const struct device *device)
{
    return (uint64_t)(device->gib * (double)GIB);
}

static inline bool has_chip(const struct target *target, unsigned chips)
{
    return BIT(chip_of(target)) & chips;
}

/* Fills in the engine, and returns `format`, or the one that the target needs if that is
 * FORMAT_NONE. */
enum format target_resolve(struct target *target, enum format format);

/* The target that will serve a model: a device implies MindIE only for the families that it has. */
struct target target_serving(struct target target, json_object *config);

/* What a folder holds, as far as the choice of server and device cares. */
enum feature {
    HAS_DYNAMIC_W8A8 = 1 << 0,
    HAS_STATIC_W8A8 = 1 << 1,
    HAS_W8A16 = 1 << 2,
    HAS_FP8 = 1 << 3,
    HAS_ANY_SCHEME = (1 << 4) - 1,
    HAS_BF16 = 1 << 4,
    HAS_F16 = HAS_BF16 << 1,
    HAS_F32 = HAS_BF16 << 2,
    HAS_DYNAMIC_EXPERTS = HAS_BF16 << 3,
    HAS_STATIC_EXPERTS = HAS_BF16 << 4,
    HAS_W8A16_EXPERTS = HAS_BF16 << 5,
    HAS_FLOAT_SHARED_EXPERTS = HAS_BF16 << 6,
    HAS_DYNAMIC_ATTENTION = HAS_BF16 << 7,
    HAS_W8A16_ATTENTION = HAS_BF16 << 8,
    HAS_QUANTIZED_KV_B = HAS_BF16 << 9,
    HAS_DYNAMIC_BIAS = HAS_BF16 << 10, /* a float bias on a dynamic W8A8 layer */
    HAS_INPUT_ZERO_POINTS = HAS_BF16 << 11,
    HAS_MLA = HAS_BF16 << 12,
};

struct folder_traits {
    json_object *config; /* NULL while only the flags are known */
    enum format format;
    unsigned features;
};

/* What the dtype and the config tell. */
unsigned model_features(json_object *config, enum dtype dtype);

/* What a layer of that scheme adds, as a routed expert or as part of attention. */
unsigned linear_features(const struct scheme *scheme, bool is_expert, bool is_attention);

/* Adds what is known not to load as problems, and what is unconfirmed as warnings. */
void target_check(const struct target *target, struct folder_traits traits,
                  struct findings *findings);

/* The scheme against which the least is known, for a float model of these traits. */
const struct scheme *target_best_scheme(const struct target *target, struct folder_traits traits,
                                        bool may_be_static);

/* Whether a dynamic layer may stand beside static ones of its kind. */
bool target_mixes_schemes(const struct target *target);

/* Whether static inputs may have a zero point. */
bool target_takes_zero_points(const struct target *target);
