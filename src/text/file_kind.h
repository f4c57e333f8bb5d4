/* Tells a file of records from plain text: by its name, or else by its first lines. */
#pragma once

#include "base/report.h"
#include "formats/text_file.h"

enum file_kind {
    FILE_PLAIN,
    FILE_RECORDS, /* for record_file_open() */
    FILE_ARRAY,   /* for record_file_open_array() */
};

/* Takes nothing from `file`. Reports a kind that the name does not suggest, and any doubt. */
enum file_kind file_kind_of(const struct text_file *file, struct reporter *reporter);
