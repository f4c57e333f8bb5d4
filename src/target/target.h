/* What the output is for: a server, and a device to run it on. */
#pragma once

#include "formats/dtype.h"
#include "formats/scheme.h"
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
    CHIP_910B, /* and 910C */
    CHIP_HYGON_EARLY,
    CHIP_HYGON,
    CHIP_HYGON_FP8,
    CHIP_VOLTA,
    CHIP_TURING,
    CHIP_AMPERE,
    CHIP_HOPPER, /* and Ada */
    CHIP_BLACKWELL,
    CHIP_CDNA2,
    CHIP_CDNA3,
};

struct device {
    const char *name;
    enum chip chip;
    double gib;          /* usable, on one chip; some come in other sizes too */
    const char *aliases; /* in lower case and without punctuation, between spaces */
};

/* Takes a name as users type it, in any case. NULL on failure. */
const struct device *device_named(const char *name, struct error *err);

struct target {
    enum engine engine;
    const struct device *device; /* or NULL */
    bool is_engine_implied;      /* by the device or the format */
};

static inline enum chip chip_of(const struct target *target)
{
    return target->device ? target->device->chip : CHIP_NONE;
}

bool has_bf16(const struct target *target);

/* Fills in the engine, and returns `format`, or the one that the target needs if that is
 * FORMAT_NONE. */
enum format target_resolve(struct target *target, enum format format);

/* What a folder holds, as far as the choice of server and device cares. */
enum feature {
    /* The schemes of its layers are the first bits: 1 << scheme. */
    HAS_BF16 = 1 << SCHEME_COUNT,
    HAS_F32 = HAS_BF16 << 1,
    HAS_STATIC_EXPERTS = HAS_BF16 << 2,
    HAS_W8A16_EXPERTS = HAS_BF16 << 3,
    HAS_QUANTIZED_KV_B = HAS_BF16 << 4,
    LACKS_STATIC_ATTENTION = HAS_BF16 << 5, /* where MindIE demands it */
};

static inline unsigned features_of(enum dtype dtype, enum scheme scheme)
{
    return (dtype == DTYPE_BF16  ? HAS_BF16
            : dtype == DTYPE_F32 ? HAS_F32
                                 : 0) |
           (scheme ? 1u << scheme : 0);
}

/* Adds what is known not to load as problems, and what is unconfirmed as warnings. */
void target_check(const struct target *target, enum format format, unsigned features,
                  struct findings *findings);
