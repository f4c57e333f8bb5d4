/* A tokenizer in tiktoken's form. tiktoken.model ranks the tokens, and tokenizer_config.json names
 * the special ones. The pattern that splits text into words is only in the release's Python class,
 * so we read the releases whose class we know. */
#pragma once

#include "formats/tokenizer/stages.h"

#define TIKTOKEN_NAME "tiktoken.model"

enum { TIKTOKEN_SPECIALS = 256 };

/* Reads the origin's file and those beside it. The special tokens take the ids after the
 * vocabulary's, in order, and their texts live in the origin's arena. */
int tiktoken_read(struct bpe *bpe, stage_list *pre, struct span specials[TIKTOKEN_SPECIALS],
                  const struct origin *origin);
