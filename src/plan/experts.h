/* The form in which routed experts are written: a tensor for each projection, which most servers
 * load, or joined in the layout of their family. */
#pragma once

#include "src/plan/plan.h"

enum expert_form {
    EXPERTS_APART,
    EXPERTS_IN_SLABS,  /* see is_served_as_slabs */
    EXPERTS_IN_STACKS, /* as the family is published; never quantized */
};

struct expert_output {
    const struct expert_layout *layout;
    enum expert_form form;
    bool keeps_stacks;          /* the source's are written whole, whatever the form */
    struct table joined_biases; /* the source's tensors that are written as part of others */
};

/* Once every linear has its scheme and its folds. */
struct expert_output expert_output_make(const struct plan *plan, struct reporter *reporter);
void expert_output_free(struct expert_output *output);

bool keeps_stack_of(const struct expert_output *output, const struct linear *linear);
bool is_joined(const struct expert_output *output, const struct linear *linear);

/* For a linear that is joined: pushes the tensors that it is the first part of, if any. */
int add_joined(struct plan *plan, const struct expert_output *output,
               const struct planned_linear *planned, struct error *err);
