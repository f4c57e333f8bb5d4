/* Splits text into the words inside which merges apply, spelled as the vocabulary spells them. */
#pragma once

#include "formats/tokenizer/component.h"

struct pre_tokenizer {
    const char *path;
    ARRAY(struct stage) stages;
};

struct word_sink {
    void (*take)(struct span word, void *context);
    void *context;
    struct error *err;
};

int pre_tokenizer_read(struct pre_tokenizer *pre, json_object *json, const struct origin *origin);
void pre_tokenizer_free(struct pre_tokenizer *pre);

/* `is_first`: nothing comes before `text` in the input, not even an added token. */
int pre_tokenize(struct pre_tokenizer *pre, struct span text, bool is_first,
                 const struct word_sink *sink);
