#include "src/text/samples.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "src/text/conversation.h"
#include "src/text/encoder.h"
#include "src/text/fields.h"

enum {
    FEWEST_TO_EVALUATE = 2, /* one to predict from, and one to predict */
    FEWEST_TO_CALIBRATE = 32,
    ENOUGH_TO_CALIBRATE = 2048,
    ENOUGH_KINDS = 32, /* of tokens */
};

void samples_add(struct sample_set *samples, const uint32_t *ids, size_t count)
{
    array_push(&samples->all, (struct sample){ samples->ids.count, count });
    for (size_t i = 0; i < count; i++)
        array_push(&samples->ids, ids[i]);
}

void samples_free(struct sample_set *samples)
{
    free(samples->ids.items);
    free(samples->all.items);
    *samples = (struct sample_set){ 0 };
}

struct sampling {
    struct sample_set *samples;
    size_t count, length; /* at most */
    size_t shortest;      /* a record with fewer tokens is skipped */
    struct encoder *encoder;

    size_t cut_count, skipped_count;
    struct unused_fields *unused;
};

static_assert((int)RECORD_KEPT_NUMBERS > MAX_SAMPLE_TOKENS, "a sample of ids must be whole");

static void keep_latest(struct sampling *sampling)
{
    const id_list *ids = &sampling->encoder->ids;

    sampling->cut_count += ids->count > sampling->length;
    if (ids->count < sampling->shortest)
        sampling->skipped_count++;
    else
        samples_add(sampling->samples, ids->items, MIN(ids->count, sampling->length));
}

static int add_text(struct sampling *sampling, struct span text)
{
    struct encoder *encoder = sampling->encoder;

    for (size_t size = encoder_first_try(sampling->length);; size *= 2) {
        if (encoder_run(encoder, span_between(text, 0, utf8_start(text, MIN(size, text.size)))))
            return -1;
        if (size >= text.size || encoder_has_settled(encoder, sampling->length))
            break;
    }
    if (encoder->ids.count && encoder_finish(encoder, false))
        return -1;
    keep_latest(sampling);
    return 0;
}

static int add_parts(struct sampling *sampling, const struct record_file *records,
                     const struct layout *layout)
{
    struct buffer text = { 0 };
    bool failed = encoder_open(sampling->encoder) ||
                  conversation_spell(layout, sampling->encoder->markup, records, &text) ||
                  add_text(sampling, buffer_span(&text));

    free(text.bytes);
    return failed ? -1 : 0;
}

/* `mask` is NULL, or has 0 where the ids are padding. */
static int add_ids(struct sampling *sampling, const struct record_file *records, json_object *ids,
                   json_object *mask)
{
    struct encoder *encoder = sampling->encoder;

    encoder->ids.count = 0;
    for (size_t i = 0; i < json_length(ids); i++) {
        json_object *id = json_element(ids, i);
        if (json_element(mask, i) && !json_object_get_boolean(json_element(mask, i)))
            continue;
        if (!is_token_id(id) || (uint64_t)json_object_get_int64(id) >= encoder->vocabulary)
            return record_refuse(records,
                                 "%.40s is not a token id from 0 to %" PRIu64
                                 "; make the ids with this model's tokenizer",
                                 json_compact(id), encoder->vocabulary - 1);
        array_push(&encoder->ids, json_object_get_int64(id));
    }
    keep_latest(sampling);
    return 0;
}

static int refuse_shape(const struct record_file *records, json_object *value)
{
    struct span shown = span_of(json_compact(value));

    return record_refuse(records,
                         "no text in %.*s; a record is a string, or an object with \"text\", "
                         "\"prompt\", \"messages\", \"conversations\", \"instruction\", "
                         "\"question\" or \"input_ids\"; rename the field that holds the text",
                         (int)utf8_start(shown, MIN(shown.size, 80)), shown.bytes);
}

static bool is_full(const struct sampling *sampling)
{
    return sampling->samples->all.count == sampling->count;
}

static int add_record(struct sampling *sampling, const struct record_file *records,
                      json_object *record);

static json_object *first_not_null(json_object *array)
{
    for (size_t i = 0; i < json_length(array); i++)
        if (json_element(array, i))
            return json_element(array, i);
    return NULL;
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
static int add_value(struct sampling *sampling, const struct record_file *records,
                     json_object *value, json_object *mask)
{
    json_object *first = first_not_null(value);

    if (is_blank_value(value)) {
        sampling->skipped_count++;
        return 0;
    }
    if (json_span(value).bytes)
        return add_text(sampling, use_text(value));
    if (!json_length(value))
        return refuse_shape(records, records->value);
    if (message_role(first))
        return add_parts(sampling, records, &(struct layout){ .turns = value });
    if (first && !json_span(first).bytes && !json_length(first) && !json_members(first))
        return add_ids(sampling, records, value, mask);
    /* A batch, as in msModelSlim's files. */
    for (size_t i = 0; i < json_length(value); i++) {
        json_object *item = json_element(value, i);
        if (is_full(sampling))
            mark_used(item); /* it is past the samples, like the rest of the file */
        else if (json_members(item) ? add_record(sampling, records, item)
                                    : add_value(sampling, records, item, json_element(mask, i)))
            return -1;
    }
    return 0;
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
static int add_record(struct sampling *sampling, const struct record_file *records,
                      json_object *record)
{
    json_object *ids = json_member(record, "input_ids");
    struct layout layout;

    while (json_length(ids))
        ids = json_element(ids, 0);
    if (json_span(ids).bytes) /* or quoted numbers would be tokenized as text */
        return record_refuse(records, "input_ids holds a string; write it as an array of numbers");
    if (!json_object_is_type(record, json_type_object))
        return add_value(sampling, records, record, NULL);
    if (!layout_find(&layout, record))
        return refuse_shape(records, record);
    if (layout.turns || layout.prompt || layout.answer)
        return add_parts(sampling, records, &layout);
    return add_value(sampling, records, layout.whole, json_member(record, "attention_mask"));
}

/* One sample for each record. */
static int sample_records(struct sampling *sampling, struct text_file *file, enum file_kind kind)
{
    struct record_file records;
    int status = 0;

    record_file_open(&records, file, kind == FILE_ARRAY);
    while (status >= 0 && !is_full(sampling) && (status = record_file_next(&records)) > 0) {
        status = add_record(sampling, &records, records.value);
        unused_fields_add(sampling->unused, records.value);
    }
    record_file_close(&records);
    return status < 0 ? -1 : 0;
}

/* Of what the samples need, not of the file. */
#define MAX_PLAIN_BYTES (64 * MIB)

static bool is_inside_character(int byte)
{
    return byte >= 0x80 && byte < 0xc0;
}

/* Reads on until `text` has `size` bytes, and then to the end of a character. */
static int read_more(struct text_file *file, struct buffer *text, size_t size)
{
    size_t begin = text->size, line = file->line;

    while (text->size < size && text_file_peek(file) != EOF)
        buffer_append_byte(text, (char)text_file_take(file));
    while (text->size < size + 3 && is_inside_character(text_file_peek(file)))
        buffer_append_byte(text, (char)text_file_take(file));
    return text_file_check(file, span_between(buffer_span(text), begin, text->size), line);
}

static int encode_start(struct encoder *encoder, struct text_file *file, struct buffer *text,
                        size_t wanted)
{
    for (size_t size = encoder_first_try(wanted);; size *= 2) {
        if (read_more(file, text, MIN(size, MAX_PLAIN_BYTES)) ||
            encoder_run(encoder, buffer_span(text)))
            return -1;
        if (text_file_peek(file) == EOF || encoder_has_settled(encoder, wanted))
            return file->has_failed ? -1 : 0;
        if (size >= MAX_PLAIN_BYTES)
            return refuse(file->err,
                          "%s: %zu tokens need over the limit of %s of plain text; lower "
                          "--samples or --seq-len",
                          file->path, wanted, size_text(MAX_PLAIN_BYTES).text);
    }
}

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

/* Consecutive windows of the whole text. Each repeats its BOS if the model needs that. */
static int sample_plain_text(struct sampling *sampling, struct text_file *file)
{
    const id_list *ids = &sampling->encoder->ids;
    struct buffer text = { 0 };
    int status = encode_start(sampling->encoder, file, &text, sampling->count * sampling->length);
    bool is_blank = strspn(buffer_span(&text).bytes, " \t\r\n") == text.size;

    free(text.bytes);
    if (status || is_blank)
        return status;
    if (encoder_finish(sampling->encoder, true))
        return -1;
    size_t length = MIN(sampling->length, ids->count);
    size_t lead = sampling->encoder->markup->needs_start && length > 1;
    for (size_t i = 0; length && i < MIN(sampling->count, (ids->count - lead) / (length - lead));
         i++)
        add_window(sampling, ids->items, ids->count, lead, i);
    return 0;
}

static int sample_given(struct sampling *sampling, const char *name, const char *records)
{
    struct text_file file;

    text_file_open_memory(&file, name, span_of(records), sampling->encoder->err);
    return sample_records(sampling, &file, FILE_RECORDS);
}

/* embed.sh makes these from the files in corpus/. */
extern const unsigned char calibration_text[], evaluation_text[];

/* Goes round the records, so that the first samples are varied however many are taken. */
static void deal_windows(struct sampling *sampling, const struct sample_set *records)
{
    size_t lead = MIN(sampling->encoder->before.count, sampling->length - 1);
    size_t before = SIZE_MAX;

    for (size_t round = 0; sampling->samples->all.count != before; round++) {
        before = sampling->samples->all.count;
        for (size_t i = 0; i < records->all.count && !is_full(sampling); i++) {
            struct sample record = records->all.items[i];
            add_window(sampling, records->ids.items + record.first, record.length, lead, round);
        }
    }
}

static int sample_built_in(struct sampling *sampling, enum text_purpose purpose)
{
    const unsigned char *text =
        purpose == TEXT_FOR_CALIBRATION ? calibration_text : evaluation_text;
    struct sample_set records = { 0 };
    struct sampling whole = *sampling;

    whole.samples = &records;
    whole.length = MAX_SAMPLE_TOKENS;
    int status = sample_given(&whole, "the built-in text", (const char *)text);
    if (!status)
        deal_windows(sampling, &records);
    samples_free(&records);
    return status;
}

static int sample_file(struct sampling *sampling, const char *path, struct reporter *reporter)
{
    struct text_file file;
    int status = text_file_open(&file, path, sampling->encoder->err);

    if (!status) {
        enum file_kind kind = file_kind_of(&file, reporter);
        status = kind == FILE_PLAIN ? sample_plain_text(sampling, &file)
                                    : sample_records(sampling, &file, kind);
    }
    text_file_close(&file);
    return status;
}

/* As the tokenizers library truncates: the closing tokens stay, and text makes room. */
static void end_samples(struct sample_set *samples, const struct tokenizer *tokenizer)
{
    const id_list *after = &tokenizer_post_processor(tokenizer)->after;

    for (size_t i = 0; after->count && i < samples->all.count; i++) {
        struct sample sample = samples->all.items[i];
        if (sample.length > after->count)
            memcpy(samples->ids.items + sample.first + sample.length - after->count, after->items,
                   after->count * sizeof *after->items);
    }
}

static const char *how_to_get_more(const struct sampling *sampling)
{
    return is_full(sampling) || sampling->cut_count
               ? "raise --samples or --seq-len, or give more text"
               : "give more text";
}

static int check_amount(const struct sampling *sampling, enum text_purpose purpose,
                        const char *name, struct error *err)
{
    const struct sample_set *samples = sampling->samples;

    if (!samples->all.count && !sampling->skipped_count)
        return refuse(err, "%s: is empty; give a file with text, or none for the built-in text",
                      name);
    if (purpose == TEXT_FOR_EVALUATION &&
        (!samples->all.count || samples->all.items[0].length < FEWEST_TO_EVALUATE))
        return refuse(err, "%s: too short: evaluation needs a sample of at least %d tokens; %s",
                      name, FEWEST_TO_EVALUATE, how_to_get_more(sampling));
    if (purpose == TEXT_FOR_CALIBRATION && samples->ids.count < FEWEST_TO_CALIBRATE)
        return refuse(err, "%s: too short: calibration needs at least %d tokens and has %zu; %s",
                      name, FEWEST_TO_CALIBRATE, samples->ids.count, how_to_get_more(sampling));
    return 0;
}

static bool is_varied(const struct sample_set *samples)
{
    uint32_t kinds[ENOUGH_KINDS];
    size_t count = 0;

    for (size_t i = 0; i < samples->ids.count && count < ENOUGH_KINDS; i++) {
        size_t at = 0;
        while (at < count && kinds[at] != samples->ids.items[i])
            at++;
        if (at == count)
            kinds[count++] = samples->ids.items[i];
    }
    return count == ENOUGH_KINDS;
}

static void report_amount(const struct sampling *sampling, enum text_purpose purpose,
                          const char *name, struct reporter *reporter)
{
    size_t count = sampling->samples->all.count, tokens = sampling->samples->ids.count;

    if (sampling->cut_count)
        report_note(reporter, "%s: cut %zu of %zu samples to %zu tokens (--seq-len)", name,
                    sampling->cut_count, count, sampling->length);
    if (sampling->skipped_count)
        report_note(reporter, "%s: skipped %zu empty or too short record%s", name,
                    sampling->skipped_count, plural(sampling->skipped_count));
    if (count < sampling->count)
        report_note(reporter, "%s has only %zu of the %zu samples asked for", name, count,
                    sampling->count);
    if (purpose == TEXT_FOR_CALIBRATION && tokens < ENOUGH_TO_CALIBRATE)
        report_warning(reporter, "%s: only %zu tokens, and calibration is unreliable under %d; %s",
                       name, tokens, ENOUGH_TO_CALIBRATE, how_to_get_more(sampling));
    else if (purpose == TEXT_FOR_CALIBRATION && sampling->encoder->vocabulary > 8 * ENOUGH_KINDS &&
             !is_varied(sampling->samples))
        report_warning(reporter,
                       "%s: has under %d different tokens, so calibrating on it may do more harm "
                       "than good; give real text",
                       name, ENOUGH_KINDS);
}

int samples_load(struct sample_set *samples, const struct text_request *request,
                 enum text_purpose purpose, const char *model_folder, uint64_t vocabulary,
                 struct reporter *reporter, struct error *err)
{
    const char *name = request->path      ? request->path
                       : request->records ? "--calib-text"
                                          : "the built-in text";
    struct encoder encoder = { .folder = model_folder, .vocabulary = vocabulary, .err = err };
    struct unused_fields unused = { 0 };
    struct sampling sampling = {
        .samples = samples,
        .count = request->count,
        .length = request->length,
        .shortest = purpose == TEXT_FOR_EVALUATION ? FEWEST_TO_EVALUATE : 1,
        .encoder = &encoder,
        .unused = &unused,
    };

    assert(request->count && request->length);
    if (request->path && request->records)
        return refuse(err, "--calib and --calib-text both give the text; keep one");
    int status = request->path      ? sample_file(&sampling, request->path, reporter)
                 : request->records ? sample_given(&sampling, name, request->records)
                                    : sample_built_in(&sampling, purpose);
    if (!status && request->keeps_closing_tokens && encoder.tokenizer)
        end_samples(samples, encoder.tokenizer);
    if (!status && unused.names.size)
        report_note(reporter, "%s: the text in these fields is not used: %s%s", name,
                    unused.names.bytes, unused.has_more ? " and more" : "");
    if (!status)
        status = check_amount(&sampling, purpose, name, err);
    if (!status) {
        report_amount(&sampling, purpose, name, reporter);
        samples->opener_count = encoder_openers(&encoder, samples->openers);
    }
    free(unused.names.bytes);
    encoder_close(&encoder);
    return status;
}

bool tokenizer_is_usable(const char *model_folder, struct error *why)
{
    struct encoder encoder = { .folder = model_folder, .err = why };
    bool is_usable = encoder_open(&encoder) == 0;

    encoder_close(&encoder);
    return is_usable;
}
