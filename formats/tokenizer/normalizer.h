/* Rewrites text before it is split: Unicode normal forms, Prepend and Replace. */
#pragma once

#include "formats/tokenizer/component.h"

struct normalizer {
    ARRAY(struct normalizer_step) steps;
};

part_reader normalizer_add;
void normalizer_free(struct normalizer *normalizer);

/* Points `text` at the result, which lasts until the next call. */
int normalize(struct normalizer *normalizer, struct span *text, const struct origin *origin);
