/* The description file of the Ascend (msModelSlim) layouts: a flat object that gives each
 * tensor's name the type of its linear. */
#pragma once

#include "formats/dialects/dialect.h"

#define ASCEND_DESCRIPTION "quant_model_description.json"
#define ASCEND_DESCRIPTIONS "quant_model_description*.json" /* a glob; legacy ones name a type */

/* "W8A8_DYNAMIC" in a description, and "w8a8_dynamic" in config.json and file names. */
const char *ascend_type(const struct scheme *scheme);
const char *ascend_config_type(const struct scheme *scheme);

/* Reads the description at dialect->path from its `text`. */
int ascend_parse(struct dialect *dialect, const char *text, struct error *err);

/* Whether the description tells vllm-ascend of a rotation to apply to a draft model. */
bool ascend_is_rotated(const struct dialect *dialect);

/* Writes a description: begin, an entry for each tensor, finish. It keeps those of the `carried`
 * settings, which may be NULL, that still hold. */
void description_begin(struct text_stream *stream, const struct scheme *scheme, bool is_legacy,
                       json_object *carried);
void description_add(struct text_stream *stream, const char *tensor, const struct scheme *scheme);
const char *description_finish(struct text_stream *stream, struct arena *arena);
