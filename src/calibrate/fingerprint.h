/* Identifies a model and a text by content, so that copies match wherever they lie. */
#pragma once

#include "src/model/model.h"
#include "src/text/samples.h"

/* Covers every setting that the forward pass reads, every tensor's name, dtype and shape, and
 * samples of its bytes (all of a norm's), whatever shards they are in. Reading a terabyte for it
 * would cost as much as the job. */
int model_fingerprint(const struct model *model, uint64_t *hash, struct error *err);

/* What version 1 of the statistics file has in the input of that hash, or of its inverse. */
uint64_t version_1_fingerprint(const struct model *model, uint64_t hash);

uint64_t samples_fingerprint(const struct sample_set *samples);
