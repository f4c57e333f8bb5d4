/* How the published releases stack a layer's routed experts. E is their number, H the hidden size
 * and I an expert's width. */
#pragma once

#include "base/text.h"
#include "formats/json.h"

enum expert_part { STACK_GATE, STACK_UP, STACK_DOWN, STACK_PARTS };

/* "gate_proj", "up_proj" and "down_proj" */
extern const char *const expert_part_names[STACK_PARTS];

struct expert_layout {
    const char *const *families; /* NULL for any */

    /* The ends of the stacks' names, after the mixture's. Gate and up may share one. */
    const char *stacks[STACK_PARTS];
    bool is_transposed;  /* [E, H, 2I] and [E, I, H], in place of [E, 2I, H] and [E, H, I] */
    bool is_interleaved; /* gate and up alternate, where otherwise gate comes first */
    bool has_biases;     /* [E, 2I] and [E, H], under a stack's name with "_bias" */

    /* Servers take a single expert only as a slab of each stack, "experts.0.gate_up_proj". */
    bool is_served_as_slabs;
};

/* transformers' own, which it also makes of a tensor for each expert as it loads them. */
extern const struct expert_layout usual_expert_layout;

/* The family's own, or else the usual one. */
const struct expert_layout *expert_layout_of(json_object *config);

static inline bool fuses_gate_and_up(const struct expert_layout *layout)
{
    return text_is(layout->stacks[STACK_GATE], layout->stacks[STACK_UP]);
}

/* Whether a module has the name of one expert's slab, in a layout that is served so. */
bool is_expert_slab(const struct expert_layout *layout, const char *module);
