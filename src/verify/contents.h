/* Opens a folder step by step, going on after each problem so that all of them are found. */
#pragma once

#include "formats/checkpoint.h"

#include "src/target/target.h"

/* `checkpoint` is from checkpoint_locate(). No tensor is read. Fills in the engine
 * that a device implies. Returns whether the shards could be opened. */
bool check_contents(struct checkpoint *checkpoint, struct target *target,
                    struct findings *findings);
