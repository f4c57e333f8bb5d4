/* The tensors that a config calls for, as a checkpoint that has no data. It can be planned from,
 * before the model is downloaded. */
#pragma once

#include "formats/checkpoint.h"

/* The checkpoint has its config, and no shards. Refuses a family that requant cannot run. */
int checkpoint_sketch(struct checkpoint *checkpoint, struct error *err);
