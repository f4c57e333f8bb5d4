/* The numbers and choices that define a model's forward pass, read from its config. */
#pragma once

#include "formats/checkpoint.h"
#include "quant/rope.h"

struct architecture {
    const char *model_type;
    uint64_t vocabulary, hidden, intermediate, depth;
    uint64_t heads, kv_heads;
    uint64_t head_width, value_width; /* of a query or key head, and of a value head */
    double epsilon, attention_scale;
    struct rope rope;
    bool has_head_norms; /* on each query and key head, before RoPE */
    bool is_tied;
    uint64_t window, first_windowed; /* a sliding window, or 0; and the layer that it starts at */
    json_object *layer_types;        /* overrides first_windowed; the config's */
};

/* Refuses, by name, a family or a setting that the forward pass does not implement. */
int architecture_read(struct architecture *architecture, const struct checkpoint *checkpoint,
                      struct error *err);

/* How many tokens back, itself included, a token of this layer attends; 0 for all. */
uint64_t attention_window(const struct architecture *architecture, size_t layer);
