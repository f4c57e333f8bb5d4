/* What calibration adds to the text, to see inputs that the text alone would not give. */
#pragma once

#include "src/text/samples.h"

/* Adds one-token samples: the usual openers, and tokens from all over the text. The first token of
 * a sequence, the attention sink, behaves unlike any other and matters most, and a few long samples
 * have few of them. */
void samples_add_sink_tokens(struct sample_set *samples);

/* Adds samples of random tokens, a quarter as many as there are. Many neurons of the first layers
 * fire for one rare token only, which no short text has. */
void samples_add_random_tokens(struct sample_set *samples, uint64_t vocabulary);
