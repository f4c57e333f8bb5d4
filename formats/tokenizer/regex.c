#include "formats/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

/* Unicode's White_Space and its complement. PCRE2's \s takes U+180E too. */
#define SPACES "\\t-\\r \\x{85}\\p{Z}"
#define NON_SPACES                                                                             \
    "\\x{0}-\\x{8}\\x{e}-\\x{1f}!-\\x{84}\\x{86}-\\x{9f}\\p{L}\\p{M}\\p{N}\\p{P}\\p{S}\\p{Cf}" \
    "\\p{Co}\\p{Cn}"

enum { STEPS_PER_BYTE = 64 };

struct regex {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
};

/* Whether the two engines read the construct at `at` alike. */
static bool is_portable(const char *at, bool is_in_class)
{
    if (at[0] == '\\' && (at[1] == 'p' || at[1] == 'P')) /* categories, but not scripts */
        return at[2] == '{' && strcspn(at + 3, "}") <= 2;
    if (at[0] == '\\')
        return !isalnum((uint8_t)at[1]) || strchr("sSdDrntfxAz", at[1]);
    if (is_in_class)
        return at[0] != '[' && !starts_with(at, "&&");
    if (starts_with(at, "(?"))
        return strspn(at + 2, ":=!<>") || starts_with(at, "(?i:");
    if (at[0] == '{')
        return at[1] != ',' && !starts_with(at + 1 + strspn(at + 1, "0123456789,"), "}+");
    return true;
}

static int translate(const struct origin *origin, const char *pattern, struct buffer *out)
{
    bool is_in_class = false;

    for (const char *at = pattern; *at;) {
        struct span item = { at, at[0] == '\\' && at[1] ? 2 : 1 };
        if (!is_portable(at, is_in_class))
            return refuse_unsupported(origin, "regex syntax at",
                                      arena_printf(origin->arena, "\"%.12s\"", at));
        if (starts_with(at, "\\s"))
            buffer_append(out, span_of(is_in_class ? SPACES : "[" SPACES "]"));
        else if (starts_with(at, "\\S"))
            buffer_append(out, span_of(is_in_class ? NON_SPACES : "[^" SPACES "]"));
        else
            buffer_append(out, item);
        is_in_class = at[0] == '[' || (is_in_class && at[0] != ']');
        at += item.size;
    }
    return 0;
}

static struct regex *compile(const struct origin *origin, struct span pattern, uint32_t options)
{
    int problem;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern.bytes, pattern.size, options | PCRE2_UTF,
                                     &problem, &offset, NULL);

    if (!code) {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(problem, cause, sizeof cause);
        error_add(origin->err, BLAME_INPUT, "%s: cannot use the regex %.200s: %s", origin->path,
                  pattern.bytes, (const char *)cause);
        return NULL;
    }
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* where this fails, PCRE2 interprets */
    struct regex *regex = allocate(1, sizeof *regex);
    *regex = (struct regex){ code, must(pcre2_match_data_create(1, NULL)),
                             must(pcre2_match_context_create(NULL)) };
    return regex;
}

struct regex *regex_compile(const struct origin *origin, const char *pattern)
{
    struct buffer translated = { 0 };
    struct regex *regex = NULL;

    /* DeepSeek V2's: without the skip it would fail anew from each space of a run. */
    if (text_is(pattern, "\\s+$"))
        pattern = "\\s+$|\\s+(*SKIP)(*FAIL)";
    /* Oniguruma's ^ and $ match at every line. */
    if (translate(origin, pattern, &translated) == 0)
        regex = compile(origin, buffer_span(&translated), PCRE2_UCP | PCRE2_MULTILINE);
    free(translated.bytes);
    return regex;
}

struct regex *regex_literal(const struct origin *origin, struct span text)
{
    return compile(origin, text, PCRE2_LITERAL);
}

struct regex *regex_read(const struct origin *origin, json_object *pattern)
{
    struct span literal = json_span(json_member(pattern, "String"));

    if (literal.bytes)
        return regex_literal(origin, literal);
    if (json_string(pattern, "Regex"))
        return regex_compile(origin, json_string(pattern, "Regex"));
    refuse_damaged(origin, "pattern", pattern);
    return NULL;
}

void regex_free(struct regex *regex)
{
    if (!regex)
        return;
    pcre2_match_context_free(regex->limits);
    pcre2_match_data_free(regex->match);
    pcre2_code_free(regex->code);
    free(regex);
}

int regex_scan(struct regex *regex, struct span text, regex_visitor *visit, void *context,
               const struct origin *origin)
{
    const size_t *found = pcre2_get_ovector_pointer(regex->match);
    size_t done = 0;

    /* A long word takes a few steps for each letter. */
    pcre2_set_match_limit(regex->limits, MIN(STEPS_PER_BYTE * (text.size + KIB), UINT32_MAX));
    for (size_t from = 0; from <= text.size;) {
        int result = pcre2_match(regex->code, (PCRE2_SPTR)text.bytes, text.size, from,
                                 PCRE2_NO_UTF_CHECK, regex->match, regex->limits);
        if (result == PCRE2_ERROR_NOMATCH)
            break;
        if (result < 0)
            return refuse(origin->err,
                          "%s: a regex is too costly on this text; use shorter records",
                          origin->path);
        size_t match = found[0], end = found[1];
        from = match == end ? utf8_next(text, end) : end;
        if (done && end == done) /* an empty match right after another does not count */
            continue;
        if ((match > done && visit(span_between(text, done, match), false, context)) ||
            visit(span_between(text, match, end), true, context))
            return -1;
        done = end;
    }
    return done < text.size ? visit(span_between(text, done, text.size), false, context) : 0;
}
