/* The three ways from text to samples. */
#pragma once

#include "formats/text_file.h"
#include "src/text/encoder.h"
#include "src/text/samples.h"

struct sampling {
    struct sample_set *samples;
    size_t count, length; /* at most */
    size_t shortest;      /* a record with fewer tokens is skipped */
    struct encoder *encoder;

    size_t cut_count, skipped_count;
};

/* One sample for each record. */
int sample_records(struct sampling *sampling, struct text_file *file);

/* Consecutive windows of the whole text. */
int sample_plain_text(struct sampling *sampling, struct text_file *file);

int sample_built_in(struct sampling *sampling, enum text_purpose purpose);
