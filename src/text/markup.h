/* The markers that each family's chat template puts around a conversation's turns. */
#pragma once

#include "formats/tokenizer/tokenizer.h"

/* In `before`, '@' stands for the name of the role, or of the function that is called. */
struct brackets {
    const char *before, *after;
};

struct markup {
    /* The added tokens that give it away. Requests start with the first; the second is optional. */
    const char *opener, *other_token;
    const char *except_for; /* a model_type */
    const char *start;
    struct brackets system, assistant, other;
    struct brackets reasoning;
    const char *no_reasoning;            /* in its place, where a turn has none; or NULL */
    struct brackets calls, call, result; /* of tools */
    const char *call_gap;
    bool has_system_in_user_turn;
    bool needs_start; /* the model fails on any text that does not begin with `start`, its BOS */
};

/* Plain lines, which have no opener, if the tokenizer has no known markers. `model_type` may be
 * NULL. */
const struct markup *markup_for(const struct tokenizer *tokenizer, const char *model_type);
