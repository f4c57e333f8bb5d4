/* What the output is for: a server, and a device to run it on. devices.c has the table of devices,
 * servers.c that of servers, and limits.c what each pair cannot load. */
#pragma once

#include <stdio.h>

#include "formats/checkpoint.h"
#include "src/target/findings.h"

enum engine {
    ENGINE_NONE,
    ENGINE_VLLM,
    ENGINE_SGLANG,
    ENGINE_VLLM_ASCEND,
    ENGINE_MINDIE,
    ENGINE_COUNT
};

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
    NEW_HYGON = BIT(CHIP_BW1000) | BIT(CHIP_BW1100),
    HYGON_CHIPS = BIT(CHIP_HYGON_EARLY) | BIT(CHIP_K100_AI) | NEW_HYGON,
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

/* The format for a scheme where the user names none, if that is not the target's usual one; else
 * FORMAT_NONE. `config` is NULL while only the flags are known. */
enum format target_format_for(struct target target, const struct scheme *scheme,
                              json_object *config);

/* With the stand-in for its server, if that is only implied and has one. */
struct target target_stand_in(struct target target);

/* The target that will serve a model: a device implies MindIE only for the families that it has. */
struct target target_serving(struct target target, json_object *config);

/* What a folder holds, as far as the choice of server and device cares. */
enum feature {
    HAS_DYNAMIC_W8A8 = 1 << 0,
    HAS_STATIC_W8A8 = 1 << 1,
    HAS_W8A16 = 1 << 2,
    HAS_FP8 = 1 << 3,
    HAS_W4A8 = 1 << 4,
    HAS_W4A16 = 1 << 5,
    HAS_W8A8S = 1 << 6, /* which is static too */
    HAS_ANY_SCHEME = (1 << 7) - 1,
    HAS_BF16 = 1 << 7,
    HAS_F16 = HAS_BF16 << 1,
    HAS_F32 = HAS_BF16 << 2,
    HAS_DYNAMIC_EXPERTS = HAS_BF16 << 3,
    HAS_STATIC_EXPERTS = HAS_BF16 << 4,
    HAS_W8A16_EXPERTS = HAS_BF16 << 5,
    HAS_FLOAT_SHARED_EXPERTS = HAS_BF16 << 6,
    HAS_DYNAMIC_ATTENTION = HAS_BF16 << 7,
    HAS_W8A16_ATTENTION = HAS_BF16 << 8,
    HAS_QUANTIZED_KV_B = HAS_BF16 << 9,
    HAS_DYNAMIC_BIAS = HAS_BF16 << 10, /* a float bias on a dynamic W8A8 linear */
    HAS_INPUT_ZERO_POINTS = HAS_BF16 << 11,
    HAS_MLA = HAS_BF16 << 12,
    NEEDS_STAND_IN = HAS_BF16 << 13, /* the server has the family, but not this model of it */
    HAS_DENSE_W4A8 = HAS_BF16 << 14, /* outside the routed experts */
    HAS_DENSE_W4A16 = HAS_BF16 << 15,
    HAS_W4A16_EXPERTS = HAS_BF16 << 16,
    HAS_GROUPS_OF_32 = HAS_BF16 << 17,
    HAS_WIDER_GROUPS = HAS_BF16 << 18,
    HAS_INT8_CACHE = HAS_BF16 << 19,
    HAS_FP8_CACHE = HAS_BF16 << 20,
    HAS_SLIDING_WINDOW = HAS_BF16 << 21,
};

struct folder_traits {
    json_object *config; /* NULL while only the flags are known */
    enum format format;
    unsigned features;
};

/* As target_serving(), once the tensors are known too. */
struct target target_serving_folder(struct target target, struct folder_traits traits);

/* What the dtype and the config tell. */
unsigned model_features(json_object *config, enum dtype dtype);

/* What a scheme adds wherever it is used: 0 for float, and for one that no server is known to load.
 * And what a linear of that scheme adds, as a routed expert or as part of attention. */
unsigned scheme_features(const struct scheme *scheme);
unsigned linear_features(const struct scheme *scheme, bool is_expert, bool is_attention);
unsigned group_features(uint64_t size);
unsigned cache_features(enum code code);

/* Adds what is known not to load as problems, and what is unconfirmed as warnings. */
void target_check(const struct target *target, struct folder_traits traits,
                  struct findings *findings);

/* The first of those, as text; NULL if there is none of that kind. */
const char *target_objection(const struct target *target, struct folder_traits traits,
                             enum finding_kind kind, struct arena *arena);

/* How much is known against a folder. Any problem outweighs all doubts. */
size_t target_objections(const struct target *target, struct folder_traits traits);

/* The scheme against which the least is known, for a float model of these traits. A tie goes to
 * `preferred`. */
const struct scheme *target_best_scheme(const struct target *target, struct folder_traits traits,
                                        const struct scheme *preferred, bool may_be_static);

/* The schemes of a folder's linears, as a bit for each scheme_number(). Starts zeroed. */
struct scheme_use {
    unsigned in_attention, elsewhere; /* W4A8 counts here as the W8A8 that stands beside it */
    unsigned in_experts;              /* routed ones, outside an MTP layer */
    bool in_mtp_layer;                /* one that is numbered like the other layers */
};

void scheme_use_add(struct scheme_use *use, const struct scheme *scheme, const char *linear,
                    json_object *config);

/* Of a set of those bits, the first in the table of schemes; NULL if it is empty. */
const struct scheme *first_scheme_in(unsigned set);

/* The scheme that stands for the whole folder. */
const struct scheme *main_scheme(struct scheme_use use);

/* A folder's headers and descriptions, as they are stored or as they are planned. */
struct folder_view {
    json_object *config; /* or NULL */
    const struct dialect *dialect;
    const struct shard_set *stored; /* the rules read no data, so its tensors need no files */
    const struct target *target;
    struct findings *findings;
    bool is_family_known;
};

/* How devices share a model. Each data-parallel rank has its own cache, and its own copy of all but
 * the routed experts, on `tensor` devices. The routed experts are spread over all devices: each is
 * cut into parts or, with expert parallelism, lies whole on one. */
struct parallelism {
    unsigned tensor, data;
    bool has_expert_parallel;
};

static inline unsigned devices_of(struct parallelism parallelism)
{
    return parallelism.tensor * parallelism.data;
}

struct launch {
    const char *path;
    struct folder_traits traits;
    enum dtype dtype;
    struct parallelism parallelism; /* zeros if it is not known */
    uint64_t context;               /* in tokens; 0 for all that the model allows */
    bool gives_vectors;             /* it is an embedding model */
};

/* A server is a file that defines one of these, a constant in `enum engine` and a row in `servers`.
 * Any function but `print_command` may be NULL. */
struct server {
    const char *name, *title;    /* on the command line, and in messages */
    enum format format;          /* that it reads best */
    const char *const *families; /* globs for the model_types that it has; NULL for any */
    enum engine stand_in;        /* for other families, where the server is only implied */

    /* Memory and command. `launch->path` comes quoted. */
    unsigned memory_percent;   /* of a device, by default */
    unsigned half_cache_chips; /* on which the KV cache gets half of what the weights leave */
    bool is_given_context;     /* by that command */
    void (*print_command)(FILE *out, const struct target *target, const struct launch *launch);

    /* The command that makes W8A8SC of a W8A8S folder. Both paths come quoted. */
    const char *(*compress_command)(const char *from, const char *to, unsigned devices,
                                    struct arena *arena);

    /* Data and expert parallelism. */
    unsigned tensor_parallel_chips; /* on which neither is known to work */
    bool deals_experts_unevenly;    /* so the devices need not divide them */
    bool copies_shared_experts;     /* to each device, when both are on */

    /* What it can mix. */
    bool mixes_schemes;       /* a dynamic linear may stand beside static ones of its kind */
    bool may_fuse_with_float; /* it may take a fused group of which part is float */
    bool (*needs_static)(json_object *config, const char *linear); /* as the rest of attention is */
    bool (*needs_float)(json_object *config, const char *linear);

    /* What is written for it. */
    bool drafts_from_unnormed_states; /* its MTP layer gets the final norm's input */
    const char *const *f16_families;  /* that it runs in FP16 whatever the config says; or NULL */
    bool (*needs_split_experts)(json_object *config);
    bool refuses_quantized_stacks; /* any stack of experts in a quantized folder */
    bool takes_int8_slabs;         /* in compressed-tensors, as dynamic W8A8 */
    const char *(*tensor_name)(const char *usual, struct arena *arena);
    void (*edit_config)(json_object *config, enum dtype dtype, const struct target *target);
    void (*state_schemes)(json_object *config, enum dtype dtype, struct scheme_use use);
    unsigned umask; /* that keeps files as private as it demands; or 0 */

    /* Its checks. Only for check_mode() need the path exist; a folder's may be NULL. */
    bool opens_every_shard;                                        /* whatever the index says */
    const char *(*why_unloadable)(const struct folder_view *view); /* or NULL; see NEEDS_STAND_IN */
    void (*check_tensors)(const struct folder_view *view, struct scheme_use use);
    void (*check_folder)(const char *path, size_t entries, const struct target *target,
                         struct findings *findings);
    void (*check_size)(const char *path, uint64_t size, struct findings *findings);
    void (*check_mode)(const char *path, struct findings *findings);
};

/* With no engine, the row has no name and gives vLLM's command. */
extern const struct server *const servers[ENGINE_COUNT];
extern const struct server any_server, vllm_server, vllm_ascend_server, sglang_server,
    mindie_server;

static inline const struct server *server_of(const struct target *target)
{
    return servers[target->engine];
}

bool server_lacks_family(const struct target *target, json_object *config);
bool server_needs_split_experts(const struct target *target, json_object *config);
bool server_needs_static(const struct target *target, json_object *config, const char *linear);
bool server_forces_f16(const struct target *target, json_object *config);
bool server_halves_cache(const struct target *target);
bool server_lacks_data_parallel(const struct target *target);

/* Adds to an Ascend folder's config what any of the servers that may be given it reads there. */
void servers_state_schemes(json_object *config, enum dtype dtype, struct scheme_use use);

/* The command, or the settings of a server that has none. */
const char *launch_command(const struct target *target, const struct launch *launch,
                           struct arena *arena);

/* For the servers' commands. */
bool needs_remote_code(json_object *config);

static inline bool is_all_dynamic(unsigned features)
{
    return (features & HAS_ANY_SCHEME) == HAS_DYNAMIC_W8A8;
}

static inline bool target_mixes_schemes(const struct target *target)
{
    return server_of(target)->mixes_schemes && !has_chip(target, BIT(CHIP_310P));
}

/* Whether static inputs may have a zero point. */
static inline bool target_takes_zero_points(const struct target *target)
{
    return !has_chip(target, HYGON_CHIPS);
}
