/* What happens to text before merging: the normalizer rewrites it, and the pre-tokenizer rewrites
 * it further and splits it into words. Each is a list of stages. */
#pragma once

#include "formats/tokenizer/bpe.h"

typedef ARRAY(struct stage) stage_list;

/* Both append to a stage_list. */
part_reader read_normalizer, read_pre_tokenizer;

/* Appends a split that makes a word of each match, and of each gap between two. */
int add_word_split(stage_list *stages, const char *pattern, const struct origin *origin);
void stages_free(stage_list *stages);

/* Points `text` at the result, which lasts until the next call. */
int normalize(stage_list *stages, struct span *text, const struct origin *origin);

/* Has `bpe` append the ids of each word. `is_first`: nothing comes before `text` in the input, not
 * even an added token. */
int pre_tokenize(stage_list *stages, struct span text, bool is_first, struct bpe *bpe, id_list *ids,
                 const struct origin *origin);
