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

/* The first reads an array if the file's name or first line suggests one; the second, whenever the
 * file starts with a bracket. */
void record_file_open(struct record_file *records, struct text_file *file);
void record_file_open_array(struct record_file *records, struct text_file *file);
void record_file_close(struct record_file *records);

/* 1 with a new record, 0 at the end, -1 on failure. */
int record_file_next(struct record_file *records);

/* Refuses the latest record, saying where it is. */
int record_refuse(const struct record_file *records, const char *format, ...) PRINTF_LIKE(2);
