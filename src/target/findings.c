#include "src/target/findings.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_ENFORCED = 8 };

void findings_add(struct findings *findings, enum finding_kind kind, const char *format, ...)
{
    struct arena *arena = &findings->arena;
    struct problem found;
    va_list args;

    va_start(args, format);
    problem_format(&found, format, args);
    va_end(args);
    array_push(&findings->of[kind],
               (struct finding){ arena_printf(arena, "%s", found.text),
                                 arena_printf(arena, "%s", found.cause),
                                 arena_printf(arena, "%s", problem_remedy(&found)) });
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

static int compare_findings(const void *a, const void *b)
{
    return strcmp(((const struct finding *)a)->text, ((const struct finding *)b)->text);
}

void findings_sort(struct findings *findings, size_t first)
{
    size_t count = findings->of[FINDING_PROBLEM].count - first;

    if (count)
        qsort(findings->of[FINDING_PROBLEM].items + first, count, sizeof(struct finding),
              compare_findings);
}

int findings_enforce(struct findings *findings, struct reporter *reporter, struct error *err)
{
    size_t problems = findings->of[FINDING_PROBLEM].count,
           doubts = findings->of[FINDING_DOUBT].count;

    for (size_t i = 0; i < MIN(problems, (size_t)MOST_ENFORCED); i++)
        error_add(err, BLAME_INPUT, "the output would not load: %s",
                  findings->of[FINDING_PROBLEM].items[i].text);
    for (size_t i = 0; i < MIN(doubts, (size_t)MOST_ENFORCED) && !problems; i++)
        report_warning(reporter, "%s", findings->of[FINDING_DOUBT].items[i].text);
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
