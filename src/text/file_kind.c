#include "src/text/file_kind.h"

#include <string.h>

#include "formats/record_file.h"
#include "src/text/fields.h"
#include "src/text/layout.h"

enum { PROBED_RECORDS = 4, LONGEST_PROBED_LINE = 1 << 20 };

/* Of the first lines, or of the first elements of an array. */
struct tally {
    size_t all, json, strings, lists, known; /* the last: objects in a known layout */
};

static void count_value(struct tally *tally, json_object *value)
{
    struct layout layout;

    tally->json++;
    tally->strings += json_object_is_type(value, json_type_string);
    tally->lists += json_length(value) > 0;
    tally->known += layout_find(&layout, value);
}

static bool skip_line(struct text_file *file)
{
    for (size_t i = 0; i < LONGEST_PROBED_LINE; i++)
        if (text_file_take(file) == '\n')
            return true;
    return false;
}

static void probe_lines(struct text_file *file, struct record_file *records, struct tally *tally)
{
    for (int byte; tally->all < PROBED_RECORDS && (byte = text_file_skip_blanks(file)) != EOF;) {
        tally->all++;
        if (byte != '{' && byte != '[' && byte != '"') {
            if (!skip_line(file))
                return;
        } else if (record_file_next(records) > 0) {
            count_value(tally, records->value);
        }
    }
}

static void probe_array(struct record_file *records, struct tally *tally)
{
    for (int status; tally->all < PROBED_RECORDS && (status = record_file_next(records));) {
        tally->all++;
        if (status < 0)
            return;
        count_value(tally, records->value);
    }
}

/* Any fault of the file is met again when it is read in earnest. */
static struct tally probe(const char *path, enum file_kind kind)
{
    struct error ignored = { 0 };
    struct record_file records = { 0 };
    struct tally tally = { 0 };
    struct text_file file;

    if (text_file_open(&file, path, &ignored) == 0) {
        if (kind == FILE_ARRAY)
            record_file_open_array(&records, &file);
        else
            record_file_open(&records, &file);
        if (records.is_array)
            probe_array(&records, &tally);
        else if (kind == FILE_RECORDS)
            probe_lines(&file, &records, &tally);
    }
    record_file_close(&records);
    text_file_close(&file);
    return tally;
}

static enum file_kind guess_kind(const char *path, bool *is_doubtful)
{
    struct tally lines = probe(path, FILE_RECORDS);

    /* Not strings alone: a line of prose may be a quotation. */
    if (lines.known + lines.lists && lines.known + lines.lists + lines.strings == lines.all)
        return FILE_RECORDS;
    struct tally array = probe(path, FILE_ARRAY);
    if (array.all && array.known + array.lists + array.strings == array.all)
        return FILE_ARRAY;
    *is_doubtful = lines.known || (lines.all && lines.json == lines.all) || array.json > 1;
    return FILE_PLAIN;
}

enum file_kind file_kind_of(const struct text_file *file, struct reporter *reporter)
{
    bool is_doubtful = false;

    if (text_file_is(file, ".jsonl") || text_file_is(file, ".ndjson") ||
        text_file_is(file, ".json"))
        return FILE_RECORDS;
    enum file_kind kind = guess_kind(file->path, &is_doubtful);
    if (kind != FILE_PLAIN)
        report_note(reporter, "%s: holds JSON records, so each is read as a sample", file->path);
    if (is_doubtful)
        report_warning(reporter,
                       "%s: looks like JSON, but is read as plain text, with its quotes and "
                       "escapes; if it holds records, name it .jsonl or .json",
                       file->path);
    return kind;
}
