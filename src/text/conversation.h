/* Makes one text of the parts of a record. A conversation is spelled as the model's chat template
 * roughly would, without running Jinja. */
#pragma once

#include "formats/record_file.h"
#include "formats/tokenizer/tokenizer.h"
#include "src/text/layout.h"

/* Appends it to `text`. `layout` is that of the latest of `records`. */
int conversation_spell(const struct layout *layout, const struct tokenizer *tokenizer,
                       const struct record_file *records, struct buffer *text);

/* The token that follows BOS in a chat, or NO_TOKEN. */
uint32_t chat_opener(const struct tokenizer *tokenizer);
