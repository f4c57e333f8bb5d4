/* The tensors of the vision towers and their projectors, in the names of the published releases.
 * No tower is run: these tables only size a model by its config. */
#pragma once

#include "formats/shards.h"
#include "src/model/settings.h"

struct tower;

extern const struct tower qwen_tower, idefics_tower, gemma3_tower, gemma4_tower, kimi_tower,
    llama4_tower, step_tower, glm_tower;

/* Adds the name and shape of each tensor to `set`. `settings` are those of the whole model. */
void tower_sketch(const struct tower *tower, const struct settings *settings, uint64_t text_hidden,
                  struct shard_set *set);
