/* Layers for multi-token prediction (DeepSeek-V3, arXiv:2412.19437), from which servers draft
 * tokens. The model checks each draft, so such a layer decides its speed, and never its answers. */
#pragma once

#include "src/model/binder.h"

/* Binds the model's MTP layer, after all else. Returns NULL, and leaves the binder's tensors and
 * the model's inputs as they were, unless there is just one, whole and with no tensor unknown to
 * us. */
const struct mtp *bind_mtp(struct binder *binder);
