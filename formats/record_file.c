#include "formats/record_file.h"

#include <stdlib.h>
#include <string.h>

struct short_text record_place(const struct record_file *records)
{
    if (records->is_array)
        return short_printf("record %zu (line %zu)", records->number, records->line);
    return short_printf("line %zu", records->line);
}

/* Whether the next line is a bracket alone, as it is in an indented array. */
static bool starts_indented_array(struct text_file *file)
{
    text_file_skip_blanks(file);
    return span_starts_with(file->ahead, span_of("[\n")) ||
           span_starts_with(file->ahead, span_of("[\r\n"));
}

void record_file_open(struct record_file *records, struct text_file *file, bool may_be_array)
{
    /* The datasets library writes JSON Lines under the name .json too. */
    may_be_array = may_be_array || text_file_is(file, ".json") || starts_indented_array(file);
    *records =
        (struct record_file){ .file = file,
                              .is_array = may_be_array && text_file_skip_blanks(file) == '[' };
    if (records->is_array) {
        text_file_take(file);
        records->has_ended = text_file_skip_blanks(file) == ']' && text_file_take(file);
    }
}

void record_file_close(struct record_file *records)
{
    json_object_put(records->value);
    free(records->text.bytes);
}

static int take_text(struct record_file *records)
{
    struct json_nesting nesting = { 0 };
    bool is_indented = false; /* an object on several lines, as jq writes it */
    int byte;

    records->text.size = 0;
    while ((byte = text_file_take(records->file)) != EOF) {
        bool is_outside = json_nesting_step(&nesting, (char)byte);
        if (byte == '\n' && records->text.size == 1)
            is_indented = records->text.bytes[0] == '{';
        bool ends_element = is_outside && (byte == ',' || byte == ']');
        bool ends_line = byte == '\n' && (is_outside || !is_indented);
        if (records->is_array ? ends_element : ends_line)
            break;
        if (nesting.containers > JSON_MAX_CONTAINERS)
            return record_refuse(records, "over the limit of %d objects and arrays; split it",
                                 JSON_MAX_CONTAINERS);
        if (records->text.size == MAX_RECORD_BYTES)
            return record_refuse(records, "over the limit of %s for a record; split it",
                                 size_text(MAX_RECORD_BYTES).text);
        buffer_append_byte(&records->text, (char)byte);
    }
    records->has_ended = byte == ']';
    if (text_file_check(records->file, buffer_span(&records->text), records->line))
        return -1;
    if (records->is_array && byte == EOF)
        return record_refuse(records, "bad JSON: the file ends inside the array; look for a "
                                      "missing quote or bracket, or copy the file again");
    return 0;
}

/* At least the number of zeros and falses in the record's attention_mask. */
static size_t count_padding(const char *text)
{
    const char *mask = strstr(text, "\"attention_mask\"");
    size_t count = 0;

    if (mask)
        mask = strchr(mask, '[');
    for (; mask && *mask && *mask != '"'; mask++)
        count += *mask == '0' || *mask == 'f';
    return count;
}

static void shorten_arrays(struct buffer *text)
{
    static const char numbers[] = "0123456789+-.eE, \t\r\n";
    struct json_nesting nesting = { 0 };
    size_t kept = RECORD_KEPT_NUMBERS + count_padding(text->bytes), commas = 0, size = 0;

    for (const char *at = text->bytes; *at; at++) {
        if (nesting.is_quoted || !strchr(numbers, *at)) {
            commas = 0;
        } else if (*at == ',' && ++commas == kept) {
            const char *end = at + strspn(at, numbers);
            if (*end == ']')
                at = end;
        }
        json_nesting_step(&nesting, *at);
        text->bytes[size++] = *at;
    }
    text->bytes[size] = '\0';
    text->size = size;
}

static int parse(struct record_file *records)
{
    if (records->text.size > RECORD_KEPT_NUMBERS)
        shorten_arrays(&records->text);
    json_tokener *tokener = must(json_tokener_new_ex(JSON_MAX_DEPTH));
    struct span text = buffer_span(&records->text);

    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    json_object_put(records->value);
    records->value = json_tokener_parse_ex(tokener, text.bytes, (int)text.size + 1);
    enum json_tokener_error problem = json_tokener_get_error(tokener);
    size_t end = MIN(json_tokener_get_parse_end(tokener), text.size);

    json_tokener_free(tokener);
    if (problem == json_tokener_success)
        return 0;
    const char *typo =
        text.size ? json_typo_at(text.bytes, end) : "a comma with no record after it";

    if (typo)
        return record_refuse(records, "bad JSON: %s; remove it", typo);
    return record_refuse(records, "bad JSON: %s; %s", json_tokener_error_desc(problem),
                         records->is_array ? "correct it"
                                           : "put one whole record on each line, or all of them "
                                             "in one array in a .json file");
}

int record_file_next(struct record_file *records)
{
    struct text_file *file = records->file;
    bool is_at_end = text_file_skip_blanks(file) == EOF;

    if (file->has_failed)
        return -1;
    if (is_at_end && (records->has_ended || !records->is_array))
        return 0;
    if (records->has_ended)
        return refuse(file->err,
                      "%s: line %zu: bad JSON: more text after the array; if each line is a "
                      "record, name the file .jsonl",
                      file->path, file->line);
    records->number++;
    records->line = file->line;
    return take_text(records) || parse(records) ? -1 : 1;
}
