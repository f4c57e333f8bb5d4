#include "src/text/samples.h"

#include <assert.h>
#include <stdlib.h>

#include "base/text.h"
#include "src/text/sources.h"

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

static int sample_given(struct sampling *sampling, const char *name, const char *records)
{
    struct text_file file;

    text_file_open_memory(&file, name, span_of(records), sampling->encoder->err);
    return sample_records(sampling, &file, FILE_RECORDS);
}

static const char *how_to_get_more(const struct sampling *sampling)
{
    return sampling->samples->all.count == sampling->count || sampling->cut_count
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
        kinds[count] = samples->ids.items[i];
        while (kinds[at] != kinds[count])
            at++;
        count += at == count;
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
