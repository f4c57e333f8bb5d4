/* A checkpoint's weight matrices under their module names, with fused experts taken apart. */
#pragma once

#include "formats/checkpoint.h"
#include "src/source/roles.h"

struct layer {
    const char *name;
    enum role role;
    const struct tensor *tensor;
    uint64_t first_row, rows, cols; /* its part of the tensor */
};

/* Starts zeroed. */
struct layer_set {
    struct arena arena;
    ARRAY(struct layer) all; /* in the order of the checkpoint's tensors */
    struct table by_name;
};

/* Free the set even after a failure. */
int layers_find(struct layer_set *layers, const struct checkpoint *checkpoint, struct error *err);
void layers_free(struct layer_set *layers);

/* Whether a tensor stacks a layer's experts under transformers' names, in whatever layout. */
bool is_fused_experts(const char *tensor, struct shape shape);
