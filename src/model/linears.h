/* A checkpoint's weight matrices under their module names, with fused experts taken apart. */
#pragma once

#include "formats/checkpoint.h"
#include "src/model/roles.h"

struct linear {
    const char *name;
    enum role role;
    const struct tensor *tensor;
    uint64_t first_row, rows, cols; /* its part of the tensor */
};

/* Starts zeroed. */
struct linear_set {
    struct arena arena;
    ARRAY(struct linear) all; /* in the order of the checkpoint's tensors */
    struct table by_name;
};

/* Free the set even after a failure. */
int linears_find(struct linear_set *linears, const struct checkpoint *checkpoint,
                 struct error *err);
void linears_free(struct linear_set *linears);

/* Whether a tensor stacks a layer's experts under transformers' names, in whatever layout. */
bool is_fused_experts(const char *tensor, struct shape shape);
