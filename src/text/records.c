#include <inttypes.h>
#include <stdlib.h>

#include "src/text/chat.h"
#include "src/text/sources.h"

/* The first of these that a record has is its sample. */
static const char *const keys[] = { "input_ids", "text", "messages", "prompt",
                                    "inputs_pretokenized" };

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

static int add_chat(struct sampling *sampling, const struct record_file *records,
                    json_object *messages)
{
    struct buffer text = { 0 };
    bool failed = encoder_open(sampling->encoder) ||
                  chat_render(sampling->encoder->tokenizer, messages, records, &text) ||
                  add_text(sampling, buffer_span(&text));

    free(text.bytes);
    return failed ? -1 : 0;
}

static json_object *element(json_object *array, size_t i)
{
    return i < json_length(array) ? json_object_array_get_idx(array, i) : NULL;
}

/* `mask` is NULL, or has 0 where the ids are padding. */
static int add_ids(struct sampling *sampling, const struct record_file *records, json_object *ids,
                   json_object *mask)
{
    struct encoder *encoder = sampling->encoder;

    encoder->ids.count = 0;
    for (size_t i = 0; i < json_length(ids); i++) {
        json_object *id = element(ids, i);
        if (element(mask, i) && !json_object_get_boolean(element(mask, i)))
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
                         "\"prompt\", \"inputs_pretokenized\", \"messages\" or \"input_ids\"",
                         (int)utf8_start(shown, MIN(shown.size, 80)), shown.bytes);
}

static bool is_full(const struct sampling *sampling)
{
    return sampling->samples->all.count == sampling->count;
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
static int add_value(struct sampling *sampling, const struct record_file *records,
                     json_object *value, json_object *mask)
{
    json_object *first = element(value, 0);

    if (json_span(value).bytes)
        return add_text(sampling, json_span(value));
    if (!json_object_is_type(value, json_type_array))
        return refuse_shape(records, records->value);
    if (json_object_is_type(first, json_type_object))
        return add_chat(sampling, records, value);
    if (!json_span(first).bytes && !json_length(first))
        return add_ids(sampling, records, value, mask);
    /* A batch, as in msModelSlim's files. */
    for (size_t i = 0; i < json_length(value) && !is_full(sampling); i++)
        if (add_value(sampling, records, element(value, i), element(mask, i)))
            return -1;
    return 0;
}

static int add_record(struct sampling *sampling, const struct record_file *records)
{
    json_object *record = records->value, *ids = json_member(record, "input_ids");

    while (json_length(ids))
        ids = element(ids, 0);
    if (json_span(ids).bytes) /* or quoted numbers would be tokenized as text */
        return record_refuse(records, "input_ids holds a string; write it as an array of numbers");
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_member(record, keys[i]))
            return add_value(sampling, records, json_member(record, keys[i]),
                             json_member(record, "attention_mask"));
    return add_value(sampling, records, record, NULL);
}

int sample_records(struct sampling *sampling, struct text_file *file)
{
    struct record_file records;
    int status = 0;

    record_file_open(&records, file);
    while (status >= 0 && !is_full(sampling) && (status = record_file_next(&records)) > 0)
        status = add_record(sampling, &records);
    record_file_close(&records);
    return status < 0 ? -1 : 0;
}
