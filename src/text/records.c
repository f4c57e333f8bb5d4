#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "src/text/conversation.h"
#include "src/text/sources.h"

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
                  conversation_spell(layout, sampling->encoder->tokenizer, records, &text) ||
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
        json_object *id = element_at(ids, i);
        if (element_at(mask, i) && !json_object_get_boolean(element_at(mask, i)))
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
        if (element_at(array, i))
            return element_at(array, i);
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
        json_object *item = element_at(value, i);
        if (is_full(sampling))
            mark_used(item); /* it is past the samples, like the rest of the file */
        else if (json_members(item) ? add_record(sampling, records, item)
                                    : add_value(sampling, records, item, element_at(mask, i)))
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
        ids = element_at(ids, 0);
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

int sample_records(struct sampling *sampling, struct text_file *file, enum file_kind kind)
{
    struct record_file records;
    int status = 0;

    if (kind == FILE_ARRAY)
        record_file_open_array(&records, file);
    else
        record_file_open(&records, file);
    while (status >= 0 && !is_full(sampling) && (status = record_file_next(&records)) > 0) {
        status = add_record(sampling, &records, records.value);
        unused_fields_add(sampling->unused, records.value);
    }
    record_file_close(&records);
    return status < 0 ? -1 : 0;
}
