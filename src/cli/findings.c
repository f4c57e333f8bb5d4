/* Problems and warnings, as `verify` and `inspect` print them. */
#include "src/cli/commands.h"

enum { FINDINGS_SHOWN = 100 };

void describe_findings(json_object *out, const struct findings *findings)
{
    static const char *const keys[FINDING_KINDS] = { "problems", "warnings", "unchecked" };

    json_set_flag(out, "ok", !findings->of[FINDING_PROBLEM].count);
    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++) {
        json_object *list = json_set_array(out, keys[kind]);
        for (size_t i = 0; i < findings->of[kind].count; i++) {
            json_object *entry = must(json_object_new_object());
            json_set_text(entry, "message", findings->of[kind].items[i]);
            json_object_array_add(list, entry);
        }
    }
}

void print_findings(const struct findings *findings)
{
    static const char *const prefixes[FINDING_KINDS] = { "problem: ", "warning: ",
                                                         "not checked: " };

    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++) {
        size_t count = findings->of[kind].count;
        for (size_t i = 0; i < MIN(count, (size_t)FINDINGS_SHOWN); i++)
            print_lines(stdout, prefixes[kind], findings->of[kind].items[i]);
        if (count > FINDINGS_SHOWN)
            printf("%sand %zu more, which --json lists\n", prefixes[kind], count - FINDINGS_SHOWN);
    }
}

int fail_on_problems(const char *path, const struct findings *findings, struct error *err)
{
    size_t count = findings->of[FINDING_PROBLEM].count;

    fflush(stdout);
    return count ? fail(err, "%s: %zu problem%s", path, count, plural(count)) : 0;
}
