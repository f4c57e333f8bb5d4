/* Output formats: how a quantized layer is stored, and how the folder says so. */
#pragma once

#include "src/plan/layout.h"

struct output_format {
    const char *name;
    /* Pushes the layer's weight onto plan->tensors, then its companions. */
    void (*add_linear)(struct plan *plan, const struct linear *linear, const struct scheme *scheme);

    /* Adds to `config`, and adds any file of its own. The shards are laid out by then. */
    void (*describe)(struct plan *plan, json_object *config);

    const char *(*shard_stem)(struct plan *plan); /* NULL for "model" */
    bool numbers_lone_shard;
    bool stores_tied_head; /* as a second copy of the embedding */
    bool has_f32_biases;   /* in quantized layers */
};

extern const struct output_format compressed_tensors_format, ascend_format, ascend_legacy_format;

/* A conversion's has no functions. */
const struct output_format *format_of(const struct plan *plan);

/* For add_linear: the codes, which fill elements of `dtype`; their scales, whose shape is returned;
 * and any further tensor. */
struct piece *format_add_codes(struct plan *plan, const struct linear *linear, const char *leaf,
                               enum dtype dtype);
struct shape format_add_scales(struct plan *plan, const struct linear *linear, const char *leaf,
                               enum dtype dtype);
struct piece *format_add_companion(struct plan *plan, const struct linear *linear, const char *leaf,
                                   enum recipe recipe, enum dtype dtype, struct shape shape);

/* A companion of shape [1]. `value` is exact in `dtype`, which is I8 or a plain float. */
void format_add_number(struct plan *plan, const struct linear *linear, const char *leaf,
                       enum dtype dtype, float value);
