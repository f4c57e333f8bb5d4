/* Splits text into the words inside which merges apply, spelled as the vocabulary spells them. */
#pragma once

#include "formats/tokenizer/bpe.h"

struct pre_tokenizer {
    ARRAY(struct stage) stages;
};

part_reader pre_tokenizer_add;
void pre_tokenizer_free(struct pre_tokenizer *pre);

/* Has `bpe` append the ids of each word. `is_first`: nothing comes before `text` in the input, not
 * even an added token. */
int pre_tokenize(struct pre_tokenizer *pre, struct span text, bool is_first, struct bpe *bpe,
                 id_list *ids, const struct origin *origin);
