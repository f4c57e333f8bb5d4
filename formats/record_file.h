/* Reads JSON Lines, or the elements of a JSON array, holding one record at a time. */
#pragma once

#include "formats/json.h"
#include "formats/text_file.h"

#define MAX_RECORD_BYTES (16 * MIB)

/* A tree takes 70 bytes for each number, so a longer array of numbers loses its end. It keeps this
 * many, and one more for each that the record's attention_mask marks as padding. */
enum { RECORD_KEPT_NUMBERS = 32769 };

struct record_file {
    struct text_file *file;
    bool is_array, has_ended;
    struct buffer text;

    /* The latest record: */
    size_t number, line; /* from 1 */
    json_object *value;
};

/* A file that starts with a bracket is read as one array if `may_be_array`, or if its name or first
 * line suggests one. */
void record_file_open(struct record_file *records, struct text_file *file, bool may_be_array);
void record_file_close(struct record_file *records);

/* 1 with a new record, 0 at the end, -1 on failure. */
int record_file_next(struct record_file *records);

/* Refuses the latest record, saying where it is. */
#define record_refuse(records, format, ...)                                \
    refuse((records)->file->err, "%s: %s: " format, (records)->file->path, \
           record_place(records).text, ##__VA_ARGS__)
struct short_text record_place(const struct record_file *records);
