/* A checkpoint's weight matrices under their module names, with fused experts taken apart.
 *
 * Experts from any layout of expert_layouts.h are named <mixture>.experts.<number>.gate_proj,
 * .up_proj and .down_proj, where the mixture keeps its own name: "mlp", "feed_forward",
 * "block_sparse_moe" or "moe". They are written under those names too, except that gpt-oss's are
 * joined again as they are written. */
#pragma once

#include "formats/checkpoint.h"
#include "src/model/expert_layouts.h"
#include "src/model/roles.h"

struct linear {
    const char *name;
    enum role role;
    const struct tensor *tensor;    /* [out, in]: `whole` itself, or a view of it */
    uint64_t first_row, rows, cols; /* its part of that */
    const struct tensor *whole;     /* the checkpoint's tensor that holds it */

    /* NULL unless it is an expert with a stacked bias. `bias` is a vector named <name>.bias, a view
     * of the checkpoint's `whole_bias`. */
    const struct tensor *bias, *whole_bias;
};

/* Starts zeroed. */
struct linear_set {
    struct arena arena;
    ARRAY(struct linear) all; /* in the order of the checkpoint's tensors */
    struct table by_name;
    bool has_own_layout; /* some come from stacks that are not in the usual layout */
};

/* Free the set even after a failure. */
int linears_find(struct linear_set *linears, const struct checkpoint *checkpoint,
                 struct error *err);
void linears_free(struct linear_set *linears);

/* Whether a tensor stacks a layer's experts under transformers' names, in whatever layout. */
bool is_fused_experts(const char *tensor, struct shape shape);
