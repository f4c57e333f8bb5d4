/* Token sequences to run a model on, from the user's file or the built-in text. */
#pragma once

#include "base/memory.h"
#include "base/report.h"

enum { MAX_SAMPLES = 65536, MAX_SAMPLE_TOKENS = 32768 };

enum { SAMPLE_TOKENS = 512 }; /* by default */

enum text_purpose { TEXT_FOR_CALIBRATION, TEXT_FOR_EVALUATION };

struct text_request {
    const char *path;    /* NULL: the built-in text for the purpose */
    unsigned count;      /* at most this many samples */
    unsigned length;     /* of at most this many tokens */
    const char *records; /* JSON lines, in place of a file; or NULL */
    bool
        keeps_closing_tokens; /* a sample that is cut from text still ends in the tokenizer's EOS */
};

struct sample {
    size_t first, length; /* in `ids` */
};

/* Starts zeroed. The samples lie one after another in `ids`. */
struct sample_set {
    ARRAY(uint32_t) ids;
    ARRAY(struct sample) all;

    /* The ids that real requests start with: BOS, and the opening of a chat. */
    uint32_t openers[2];
    size_t opener_count;
};

/* Takes the tokenizer from `model_folder`, unless the file holds ready ids. Every id is below
 * `vocabulary`. Free the set even after a failure. */
int samples_load(struct sample_set *samples, const struct text_request *request,
                 enum text_purpose purpose, const char *model_folder, uint64_t vocabulary,
                 struct reporter *reporter, struct error *err);
void samples_add(struct sample_set *samples, const uint32_t *ids, size_t count);
void samples_free(struct sample_set *samples);

/* Whether the folder has a tokenizer that we implement; if not, `why` says so. */
bool tokenizer_is_usable(const char *model_folder, struct error *why);
