/* Spells a conversation as the model's chat template roughly would, without running Jinja. */
#pragma once

#include "formats/record_file.h"
#include "formats/tokenizer/tokenizer.h"

/* The token that follows BOS in a chat, or NO_TOKEN. */
uint32_t chat_opener(const struct tokenizer *tokenizer);

/* Appends `messages`, an array in the latest of `records`, to `out`. */
int chat_render(const struct tokenizer *tokenizer, json_object *messages,
                const struct record_file *records, struct buffer *out);
