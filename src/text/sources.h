/* The three ways from text to samples. */
#pragma once

#include "formats/text_file.h"
#include "src/text/encoder.h"
#include "src/text/fields.h"
#include "src/text/file_kind.h"
#include "src/text/samples.h"

struct sampling {
    struct sample_set *samples;
    size_t count, length; /* at most */
    size_t shortest;      /* a record with fewer tokens is skipped */
    struct encoder *encoder;

    size_t cut_count, skipped_count;
    struct unused_fields *unused;
};

/* One sample for each record. */
int sample_records(struct sampling *sampling, struct text_file *file, enum file_kind kind);

/* Consecutive windows of the whole text. */
int sample_plain_text(struct sampling *sampling, struct text_file *file);

int sample_built_in(struct sampling *sampling, enum text_purpose purpose);
