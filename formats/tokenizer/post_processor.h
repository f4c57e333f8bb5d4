/* The special tokens that go around every text. */
#pragma once

#include "formats/tokenizer/component.h"

struct post_processor {
    id_list before, after;
};

int post_processor_read(struct post_processor *post, json_object *json,
                        const struct origin *origin);
void post_processor_free(struct post_processor *post);
