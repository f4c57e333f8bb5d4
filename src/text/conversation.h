/* Makes one text of the parts of a record. A conversation is spelled as the model's chat template
 * roughly would, without running Jinja. */
#pragma once

#include "formats/record_file.h"
#include "src/text/layout.h"
#include "src/text/markup.h"

/* Appends it to `text`. `layout` is that of the latest of `records`. */
int conversation_spell(const struct layout *layout, const struct markup *markup,
                       const struct record_file *records, struct buffer *text);
