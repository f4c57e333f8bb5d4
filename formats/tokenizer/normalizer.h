/* Rewrites text before it is split: Unicode normal forms, Prepend and Replace. */
#pragma once

#include "formats/tokenizer/component.h"

struct normalizer {
    const char *path;
    ARRAY(struct normalizer_step) steps;
};

int normalizer_read(struct normalizer *normalizer, json_object *json, const struct origin *origin);
void normalizer_free(struct normalizer *normalizer);

/* Points `text` at the result, which lasts until the next call. */
int normalize(struct normalizer *normalizer, struct span *text, struct error *err);
