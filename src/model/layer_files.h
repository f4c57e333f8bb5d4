/* Tells the staging of a model on the hub which shards a run of the model reads next. */
#pragma once

#include "src/model/model.h"

/* Those of the sublayer, and at least one more. NULL stands for the embedding. */
void expect_sublayer(const struct model *model, const struct sublayer *sublayer);

/* The most that this has on disk at once. */
uint64_t staged_layer_bytes(const struct model *model);
