/* Layers for multi-token prediction (DeepSeek-V3, arXiv:2412.19437), from which servers draft
 * tokens. The model checks each draft, so such a layer decides its speed, and never its answers. */
#pragma once

#include "src/model/binder.h"

/* In each name, # is the number of the MTP layer. One without it serves all such layers. */
struct mtp_names {
    bool follows_layers; /* it is numbered on from the model's, and has their prefix */
    const char *layer, *embedding_norm, *hidden_norm, *joiner;
    const char *final_norm, *embedding, *head; /* each may be NULL */
};

/* For each layout with one linear that joins the embedding and the states. */
extern const struct mtp_names mtp_names[MTP_DEEPSEEK_V4];

/* One of those names, for MTP layer `index` of a model of this prefix and depth; NULL for NULL. */
const char *mtp_name(const struct mtp_names *names, const char *pattern, const char *prefix,
                     size_t depth, size_t index, struct arena *arena);

/* Binds the model's MTP layer, after all else. Returns NULL, and leaves the binder's tensors and
 * the model's inputs as they were, unless there is just one, whole and with no tensor unknown to
 * us. */
const struct mtp *bind_mtp(struct binder *binder);
