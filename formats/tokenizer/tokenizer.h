/* Text to ids by a tokenizer.json, as Hugging Face's tokenizers library does it; or by a
 * tiktoken.model, as tiktoken does. A tokenizer reuses its buffers, so it serves one thread. */
#pragma once

#include "formats/tokenizer/component.h"

/* The special tokens that go around every text. */
struct post_processor {
    id_list before, after;
};

struct tokenizer;

/* The name of the file that a model's folder is tokenized by, though it may be missing. */
const char *tokenizer_file_in(const char *folder);
bool has_only_tiktoken(const char *folder); /* which may be NULL */

/* NULL on failure. */
struct tokenizer *tokenizer_open(const char *path, struct error *err);
void tokenizer_close(struct tokenizer *tokenizer);

/* Appends the ids of `text`, which is valid UTF-8, without the post-processor's. */
int tokenizer_encode(struct tokenizer *tokenizer, struct span text, id_list *ids,
                     struct error *err);

const struct post_processor *tokenizer_post_processor(const struct tokenizer *tokenizer);

/* The id of any token as the file spells it, or NO_TOKEN. */
uint32_t tokenizer_id(const struct tokenizer *tokenizer, const char *text);

/* The same for added tokens only. */
uint32_t tokenizer_added_id(const struct tokenizer *tokenizer, const char *text);
