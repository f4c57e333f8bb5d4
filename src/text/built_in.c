#include <stdlib.h>

#include "src/text/sources.h"

/* embed.sh makes these from the files in corpus/. */
extern const unsigned char calibration_text[], evaluation_text[];

/* The end of a record is too little context below this. */
enum { SHORTEST_REMAINDER = 16 };

/* Adds a record's window of the given number, if it has one. Each starts as the record does, with
 * `lead` special tokens. */
static void add_window(struct sampling *sampling, const uint32_t *ids, size_t count, size_t lead,
                       size_t number)
{
    struct sample_set *samples = sampling->samples;
    size_t room = sampling->length - lead, begin = lead + number * room;

    if (number && begin + MIN(room, (size_t)SHORTEST_REMAINDER) > count)
        return;
    size_t taken = MIN(room, count - begin);
    array_push(&samples->all, (struct sample){ samples->ids.count, lead + taken });
    for (size_t i = 0; i < lead + taken; i++)
        array_push(&samples->ids, ids[i < lead ? i : begin + i - lead]);
}

/* Goes round the records, so that the first samples are varied however many are taken. */
static void deal_windows(struct sampling *sampling, const struct sample_set *records)
{
    size_t lead = tokenizer_post_processor(sampling->encoder->tokenizer)->before.count;
    const size_t *dealt = &sampling->samples->all.count;

    lead = MIN(lead, sampling->length - 1);
    for (size_t round = 0, before = SIZE_MAX; *dealt != before; round++) {
        before = *dealt;
        for (size_t i = 0; i < records->all.count && *dealt < sampling->count; i++) {
            struct sample record = records->all.items[i];
            add_window(sampling, records->ids.items + record.first, record.length, lead, round);
        }
    }
}

int sample_built_in(struct sampling *sampling, enum text_purpose purpose)
{
    const unsigned char *text =
        purpose == TEXT_FOR_CALIBRATION ? calibration_text : evaluation_text;
    struct sample_set records = { 0 };
    struct sampling whole = *sampling;
    struct text_file file;

    whole.samples = &records;
    whole.length = MAX_SAMPLE_TOKENS;
    text_file_open_memory(&file, "the built-in text", span_of((const char *)text),
                          sampling->encoder->err);
    int status = sample_records(&whole, &file, FILE_RECORDS);
    if (!status)
        deal_windows(sampling, &records);
    samples_free(&records);
    return status;
}
