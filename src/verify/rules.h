/* What loaders demand of a folder's names, dtypes, shapes and descriptions. `verify` applies these
 * rules to a folder, and the writer to its plan. */
#pragma once

#include "formats/checkpoint.h"
#include "src/target/target.h"

struct folder_view {
    const char *path;
    json_object *config; /* or NULL */
    const struct dialect *dialect;
    const struct shard_set *stored; /* the rules read no data, so its tensors need no files */
    const struct target *target;
    struct findings *findings;
    bool is_family_known;
};

/* Returns what the folder holds, as the features of target.h. */
unsigned check_rules(const struct folder_view *view);

/* For the rules of each format. */
struct stored_linear {
    const char *name;
    const struct stored_tensor *weight;
    bool is_quantized;
    struct claim claim;
};

/* Reports a tensor of the layer that is missing, or has another shape or none of these dtypes. A
 * `shape` of rank -1 is not checked. */
void expect_part(const struct folder_view *view, const struct stored_linear *linear,
                 const char *suffix, struct shape shape, unsigned dtypes);

#define DTYPE_BIT(dtype) (1u << (dtype))
#define FLOAT_DTYPES (DTYPE_BIT(DTYPE_BF16) | DTYPE_BIT(DTYPE_F16) | DTYPE_BIT(DTYPE_F32))

void check_compressed_tensors_linear(const struct folder_view *view,
                                     const struct stored_linear *linear);
void check_compressed_tensors_folder(const struct folder_view *view);
void check_compressed_tensors_stack(const struct folder_view *view,
                                    const struct stored_tensor *stack);
void check_ascend_linear(const struct folder_view *view, const struct stored_linear *linear);
void check_ascend_folder(const struct folder_view *view);

/* `schemes` has, for attention and for the rest, a bit for each scheme in use. */
void check_mindie_config(const struct folder_view *view, const unsigned schemes[2]);
