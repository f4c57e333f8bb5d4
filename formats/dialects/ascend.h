/* The description file of the Ascend (msModelSlim) layouts: a flat object that gives each
 * tensor's name the type of its linear. */
#pragma once

#include "formats/dialects/dialect.h"

#define ASCEND_DESCRIPTION "quant_model_description.json"
#define ASCEND_DESCRIPTIONS "quant_model_description*.json" /* a glob; legacy ones name a type */

#define ASCEND_CACHE_TYPE "C8"

/* W4A8's scale_bias has a column for each share that a device may get of a row. */
enum { SCALE_BIAS_SHARES = 16 };

/* "W8A8_DYNAMIC" in a description, and "w8a8_dynamic" in config.json and file names. */
const char *ascend_type(const struct scheme *scheme);
const char *ascend_config_type(const struct scheme *scheme);

/* Reads the description at dialect->path from its `text`. */
int ascend_parse(struct dialect *dialect, const char *text, struct error *err);

/* Whether the description tells vllm-ascend of a rotation to apply to a draft model. */
bool ascend_is_rotated(const struct dialect *dialect);

/* The settings of a description. */
struct description {
    const struct scheme *scheme; /* that stands for the whole folder */
    uint64_t group_size;
    bool is_legacy, has_int8_cache;
    json_object *carried; /* a source's, of which those that still hold are kept; or NULL */
};

/* Writes a description: begin, an entry for each tensor, finish. */
void description_begin(struct text_stream *stream, struct description description);
void description_add(struct text_stream *stream, const char *tensor, const char *type);
const char *description_finish(struct text_stream *stream, struct arena *arena);
