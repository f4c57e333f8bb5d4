/* Tokens that are cut out of the text whole, before it is split into words. */
#pragma once

#include "formats/tokenizer/vocabulary.h"

struct added_token {
    uint32_t id;
    bool is_single_word, strips_left, strips_right;
};

struct added_tokens {
    ARRAY(struct added_token) all;
    struct vocabulary indexes; /* from a token's text to its place in `all` */
    ARRAY(size_t) sizes;       /* each that occurs, once */
    bool is_first_byte[256];
};

void added_tokens_add(struct added_tokens *tokens, struct span text, struct added_token token);
void added_tokens_free(struct added_tokens *tokens);

/* A search for the leftmost, longest tokens. Zero it and set `text`. */
struct added_search {
    struct span text;
    size_t at, done;

    struct span gap; /* the ordinary text before `id` */
    uint32_t id;     /* NO_TOKEN: the gap runs to the end */
};

void added_tokens_next(const struct added_tokens *tokens, struct added_search *search);
