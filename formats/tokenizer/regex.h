/* The patterns of tokenizer.json, which are written for Oniguruma, matched by PCRE2. */
#pragma once

#include "formats/tokenizer/component.h"

struct regex;

/* Each gives NULL on failure. */
struct regex *regex_compile(const struct origin *origin, const char *pattern);
struct regex *regex_literal(const struct origin *origin, struct span text);
struct regex *regex_read(const struct origin *origin, json_object *pattern); /* Regex or String */

void regex_free(struct regex *regex);

typedef int regex_visitor(struct span part, bool is_match, void *context);

/* Visits the matches in `text`, which is valid UTF-8, and the gaps between them, in order. */
int regex_scan(struct regex *regex, struct span text, regex_visitor *visit, void *context,
               const struct origin *origin);
