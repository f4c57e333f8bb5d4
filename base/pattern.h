/* Patterns for whole module names: a shell glob, or a regular expression after "re:". */
#pragma once

#include "base/error.h"

/* NULL on failure. `text` must outlive the pattern. */
struct pattern *pattern_compile(const char *text, struct error *err);

/* For one thread at a time. */
bool pattern_matches(const struct pattern *pattern, const char *name);
void pattern_free(struct pattern *pattern);
