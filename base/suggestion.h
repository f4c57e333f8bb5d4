/* Finds the name that a mistyped word was meant to be. */
#pragma once

#include "base/text.h"

/* Set `word`, and zero the rest. */
struct suggestion {
    const char *word;
    const char *best; /* NULL while none is near */
    size_t distance;
};

/* Offers `name`, by one of its spellings. */
void suggestion_offer(struct suggestion *suggestion, const char *spelling, const char *name);

/* " (did you mean X?)", or "" */
struct short_text suggestion_text(const struct suggestion *suggestion);
