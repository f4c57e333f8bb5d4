/* Output formats: how a quantized linear is stored, how the folder says so, and what loaders demand
 * of such a folder. */
#pragma once

#include "src/plan/plan.h"

/* A weight matrix of a folder, and what the folder's description says of it. */
struct stored_linear {
    const char *name;
    const struct stored_tensor *weight;
    bool is_quantized;
    bool is_slab; /* of a stack of experts, and so [in, out] */
    struct claim claim;
};

struct output_format {
    const char *name, *plural; /* on the command line, and in messages */
    bool (*has_scheme)(const struct scheme *scheme);
    enum code cache_code; /* the only one that it has for a KV cache */

    /* Pushes the linear's weight onto plan->tensors, then its companions. */
    void (*add_linear)(struct plan *plan, const struct planned_linear *planned);

    /* The same for the scales of the cache that a k_proj fills. `peaks` are the largest magnitudes
     * in each channel of the keys, and then of the values. */
    void (*add_cache_scales)(struct plan *plan, const struct planned_linear *keys,
                             const float *peaks);

    /* Adds to `config`, and adds any file of its own. The shards are laid out by then. */
    void (*describe)(struct plan *plan, json_object *config);

    const char *(*shard_stem)(struct plan *plan); /* NULL for "model" */
    bool numbers_lone_shard;
    bool stores_tied_head; /* as a second copy of the embedding */
    bool has_f32_biases;   /* in quantized linears */

    /* The rules that `verify` applies. A stack holds all the experts of a layer. */
    void (*check_linear)(const struct folder_view *view, const struct stored_linear *linear);
    void (*check_stack)(const struct folder_view *view,
                        const struct stored_tensor *stack); /* or NULL */
    void (*check_folder)(const struct folder_view *view);
};

extern const struct output_format compressed_tensors_format, ascend_format, ascend_legacy_format;

/* That of FORMAT_NONE, for a conversion, has no functions. */
extern const struct output_format *const output_formats[FORMAT_COUNT];

static inline const struct output_format *format_of(const struct plan *plan)
{
    return output_formats[plan->options->format];
}

/* Whether the settings of an Ascend source's description hold for the output too. */
bool carries_settings(const struct plan *plan);

/* For add_linear: the codes, which fill elements of `dtype`; their scales, whose shape is returned;
 * and any further tensor. */
struct piece *format_add_codes(struct plan *plan, const struct planned_linear *planned,
                               const char *leaf, enum dtype dtype);
struct shape format_add_scales(struct plan *plan, const struct planned_linear *planned,
                               const char *leaf, enum dtype dtype);
struct piece *format_add_companion(struct plan *plan, const struct planned_linear *planned,
                                   const char *leaf, enum recipe recipe, enum dtype dtype,
                                   struct shape shape);

/* A companion with `cols` elements for each row, which are made from its codes. */
struct piece *format_add_encoded(struct plan *plan, const struct planned_linear *planned,
                                 const char *leaf, enum recipe recipe, enum dtype dtype,
                                 uint64_t cols);

/* A companion of the plan's dtype that belongs to the linear's parent. */
void format_add_beside(struct plan *plan, const struct planned_linear *planned, const char *name,
                       const float *values, size_t count);

/* A companion of shape [1]. `value` is exact in `dtype`, which is I8 or a plain float. */
void format_add_number(struct plan *plan, const struct planned_linear *planned, const char *leaf,
                       enum dtype dtype, float value);

/* Reports a tensor of the linear that is missing, or has another shape or none of these dtypes. A
 * `shape` of rank -1 is not checked. */
void expect_part(const struct folder_view *view, const struct stored_linear *linear,
                 const char *suffix, struct shape shape, unsigned dtypes);

#define DTYPE_BIT(dtype) (1u << (dtype))
#define FLOAT_DTYPES (DTYPE_BIT(DTYPE_BF16) | DTYPE_BIT(DTYPE_F16) | DTYPE_BIT(DTYPE_F32))
