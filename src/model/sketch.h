/* The tensors that a config calls for, as a checkpoint that has no data. It can be planned from,
 * before the model is downloaded. They have the published release's names and layout, but are all
 * float: stored_size.h counts them as a quantized release stores them. */
#pragma once

#include "formats/checkpoint.h"

/* The checkpoint has its config, and no shards. Refuses a family that has no tables. */
int checkpoint_sketch(struct checkpoint *checkpoint, struct error *err);
