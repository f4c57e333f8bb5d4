/* Shows the tests what the tokenizer and the text input make of a file, as JSON on stdout. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"
#include "formats/record_file.h"
#include "formats/tokenizer/tokenizer.h"
#include "src/text/samples.h"

static const char usage[] =
    "usage: print_tokens encode TOKENIZER_FILE STRINGS_JSONL\n"
    "       print_tokens calibration|evaluation FOLDER|- TEXT|- COUNT LENGTH VOCABULARY";

static void print_ids(const uint32_t *ids, size_t count)
{
    putchar('[');
    for (size_t i = 0; i < count; i++)
        printf("%s%" PRIu32, i ? "," : "", ids[i]);
    puts("]");
}

/* A line for each string, without the post-processor's tokens. */
static int print_encoded(struct tokenizer *tokenizer, struct text_file *file)
{
    struct record_file records;
    id_list ids = { 0 };
    int status = 0;

    record_file_open(&records, file, false);
    while (status >= 0 && (status = record_file_next(&records)) > 0) {
        ids.count = 0;
        status = tokenizer_encode(tokenizer, json_span(records.value), &ids, file->err);
        print_ids(ids.items, ids.count);
    }
    record_file_close(&records);
    free(ids.items);
    return status;
}

static int encode(char **words, struct error *err)
{
    struct tokenizer *tokenizer = tokenizer_open(words[1], err);
    struct text_file file = { 0 };
    bool failed =
        !tokenizer || text_file_open(&file, words[2], err) || print_encoded(tokenizer, &file);

    text_file_close(&file);
    tokenizer_close(tokenizer);
    return failed ? -1 : 0;
}

static void print_message(struct reporter *self, enum report_level level, const char *text)
{
    (void)self;
    fprintf(stderr, "%s: %s\n", level == REPORT_WARNING ? "warning" : "note", text);
}

static const char *unless_dash(const char *word)
{
    return text_is(word, "-") ? NULL : word;
}

/* A line for the openers, then one for each sample. */
static int sample(char **words, struct error *err)
{
    struct text_request request = { unless_dash(words[2]), strtoul(words[3], NULL, 10),
                                    .length = strtoul(words[4], NULL, 10) };
    enum text_purpose purpose =
        text_is(words[0], "calibration") ? TEXT_FOR_CALIBRATION : TEXT_FOR_EVALUATION;
    struct reporter reporter = { .message = print_message };
    struct sample_set samples = { 0 };
    int status = samples_load(&samples, &request, purpose, unless_dash(words[1]),
                              strtoull(words[5], NULL, 10), &reporter, err);

    if (!status)
        print_ids(samples.openers, samples.opener_count);
    for (size_t i = 0; !status && i < samples.all.count; i++)
        print_ids(samples.ids.items + samples.all.items[i].first, samples.all.items[i].length);
    samples_free(&samples);
    return status;
}

int main(int argc, char **argv)
{
    struct error err = { 0 };
    int status = argc == 4   ? encode(argv + 1, &err)
                 : argc == 7 ? sample(argv + 1, &err)
                             : refuse(&err, "%s", usage);

    if (!status)
        return 0;
    fprintf(stderr, "%s\n", err.message);
    return err.blame == BLAME_INPUT ? 2 : 1;
}
