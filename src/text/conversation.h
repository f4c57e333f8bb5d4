/* Makes one text of the parts of a record. */
#pragma once

#include "formats/record_file.h"
#include "formats/tokenizer/tokenizer.h"
#include "src/text/layout.h"

/* Appends it to `text`. `layout` is that of the latest of `records`. */
int conversation_spell(const struct layout *layout, const struct tokenizer *tokenizer,
                       const struct record_file *records, struct buffer *text);
