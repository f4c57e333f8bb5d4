#include "base/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

#define REGEX_PREFIX "re:"

struct pattern {
    const char *glob;
    pcre2_code *regex;
    pcre2_match_data *match;
};

struct pattern *pattern_compile(const char *text, struct error *err)
{
    struct pattern *pattern = allocate(1, sizeof *pattern);
    PCRE2_UCHAR cause[128];
    PCRE2_SIZE at;
    int code;

    if (!starts_with(text, REGEX_PREFIX)) {
        pattern->glob = text;
        return pattern;
    }
    pattern->regex = pcre2_compile((PCRE2_SPTR)text + strlen(REGEX_PREFIX), PCRE2_ZERO_TERMINATED,
                                   PCRE2_ANCHORED | PCRE2_ENDANCHORED, &code, &at, NULL);
    if (!pattern->regex) {
        pcre2_get_error_message(code, cause, sizeof cause);
        error_add(err, BLAME_INPUT, "pattern '%s': %s at character %zu; correct it", text,
                  (const char *)cause, at + strlen(REGEX_PREFIX) + 1);
        free(pattern);
        return NULL;
    }
    pattern->match = must(pcre2_match_data_create(1, NULL));
    pcre2_jit_compile(pattern->regex, PCRE2_JIT_COMPLETE);
    return pattern;
}

bool pattern_matches(const struct pattern *pattern, const char *name)
{
    if (pattern->glob)
        return fnmatch(pattern->glob, name, 0) == 0;
    return pcre2_match(pattern->regex, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0,
                       pattern->match, NULL) >= 0;
}

void pattern_free(struct pattern *pattern)
{
    if (!pattern)
        return;
    pcre2_match_data_free(pattern->match);
    pcre2_code_free(pattern->regex);
    free(pattern);
}
