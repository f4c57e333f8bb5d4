/* A model's tokenizer, opened only once there is text for it. */
#pragma once

#include "src/text/markup.h"

/* Zero it and set the first three. */
struct encoder {
    const char *folder; /* may be NULL */
    uint64_t vocabulary;
    struct error *err;

    struct tokenizer *tokenizer;
    const struct markup *markup;
    id_list before; /* the post-processor's, or else the BOS that the model needs */
    id_list ids;    /* of the latest text */
};

/* Does nothing the second time. */
int encoder_open(struct encoder *encoder);
void encoder_close(struct encoder *encoder);

/* How much of a long text to try first for `wanted` ids; double it until they are settled. */
size_t encoder_first_try(size_t wanted);

/* Sets `ids` to those of `text`, without the post-processor's. */
int encoder_run(struct encoder *encoder, struct span text);

/* Whether more text after the latest would leave its first `wanted` ids as they are. */
bool encoder_has_settled(const struct encoder *encoder, size_t wanted);

/* Puts the post-processor's tokens around `ids`, and checks all against the vocabulary. */
int encoder_finish(struct encoder *encoder, bool may_double_bos);

/* Fills at most two, and yields how many. None if there is no usable tokenizer. */
size_t encoder_openers(struct encoder *encoder, uint32_t *openers);
