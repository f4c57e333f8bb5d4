#include "src/target/findings.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ENFORCED = 8 };

void findings_add(struct findings *findings, enum finding_kind kind, const char *format, ...)
{
    char text[4096];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    array_push(&findings->of[kind], arena_copy(&findings->arena, text, strlen(text)));
}

void findings_take(struct findings *findings, enum finding_kind kind, struct error *err)
{
    for (const char *line = err->message; has_error(err) && *line; line += *line == '\n') {
        int length = (int)strcspn(line, "\n");
        findings_add(findings, kind, "%.*s", length, line);
        line += length;
    }
    err->blame = BLAME_NONE;
    err->is_unsupported = false;
}

int findings_enforce(struct findings *findings, struct reporter *reporter, struct error *err)
{
    size_t problems = findings->of[FINDING_PROBLEM].count,
           doubts = findings->of[FINDING_DOUBT].count;

    for (size_t i = 0; i < MIN(problems, (size_t)MOST_ENFORCED); i++)
        error_add(err, BLAME_INPUT, "the output would not load: %s",
                  findings->of[FINDING_PROBLEM].items[i]);
    for (size_t i = 0; i < MIN(doubts, (size_t)MOST_ENFORCED) && !problems; i++)
        report_warning(reporter, "%s", findings->of[FINDING_DOUBT].items[i]);
    findings_free(findings);
    return problems ? -1 : 0;
}

void findings_free(struct findings *findings)
{
    for (int kind = 0; kind < FINDING_KINDS; kind++)
        free(findings->of[kind].items);
    arena_free(&findings->arena);
    *findings = (struct findings){ 0 };
}
