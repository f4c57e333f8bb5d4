/* What a module does in a model, told by its name: by the blocks' tables, and for families that
 * requant cannot run, by patterns. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "formats/dtype.h"
#include "formats/json.h"
#include "src/model/blocks/block.h"

/* Plural, for summaries. */
extern const char *const role_names[ROLE_COUNT];

enum role role_of(const char *module);
enum split split_of(const char *module);

/* Whether its input has rare values far above the rest, as that of down_proj has. */
bool has_long_tail(const char *module);

#define HEAD_WEIGHT "lm_head.weight"

/* The head that a tensor would serve as, if it is the embedding and is tied; else NULL. */
const char *tied_head_of(const char *tensor);

/* Whether a tensor is a router's weight or one of its biases. */
bool is_router_tensor(const char *tensor);

/* The component of the name that makes it part of a tower, or NULL. */
const char *tower_of(const char *module);

/* For a routed expert's projection, the length of the name up to and including ".experts";
 * otherwise 0. */
size_t experts_prefix(const char *module);

/* Servers join some siblings into one matrix. Returns the joined name's last component, or NULL. */
const char *fused_name_of(const char *module);

/* Servers load a fused group as one matrix with one scheme, and a layer's routed experts too.
 * Returns the group's name, or NULL for a module that stands alone. */
const char *fused_group_of(const char *module, json_object *config, struct arena *arena);

/* The name of another child of the module's parent. */
const char *sibling_of(const char *module, const char *name, struct arena *arena);

/* Whether a tensor of this name and shape holds a matrix for each of a layer's experts. */
bool stacks_experts(const char *tensor, struct shape shape);

/* For such a tensor, the module under which servers build the experts. */
const char *experts_module_of(const char *tensor, struct arena *arena);

bool is_attention(const char *module);

/* Whether it is the k_proj of a text model's attention. */
bool makes_cached_keys(const char *module);

/* Whether no rule covers the linear, and a server may fuse it with those beside it. */
bool has_unknown_fusion(const char *module);

/* Whether it is q_a_proj or kv_a_proj_with_mqa, which make the latents of MLA. */
bool is_latent_projection(const char *module);

/* Whether a module or a tensor is part of an MTP layer, or of any other after the last. */
bool is_mtp(const char *name, json_object *config);

/* Returned by value, like a short_text. */
struct module_name {
    char text[2 * MAX_NAME_BYTES];
};

/* A tensor's name without its last component, and a module's with ".weight". */
struct module_name module_of(const char *tensor);
struct module_name weight_name_of(const char *module);
