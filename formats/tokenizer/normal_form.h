/* Unicode's normal forms. */
#pragma once

#include <utf8proc.h>

#include "base/text.h"

/* What utf8proc_map() gives for valid text. That takes quadratic time to order a run of combining
 * marks; this does not. */
void append_in_form(struct buffer *out, struct span text, utf8proc_option_t form);
