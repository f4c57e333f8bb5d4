#include "tests/support/batch.h"

#include <string.h>

const char *clean_fingerprint(const char *const *words)
{
    expect_success(REQUANT(words));
    const char *wanted = fingerprint("out");
    remove_tree("out");
    return wanted;
}

void interrupt_once_there_is(const char *path, const char *const *words)
{
    for (int n = 1; n == 1 || !exists(path); n++) {
        remove_tree("out");
        expect_exit(REQUANT(words, .fault = text("rename:%d:kill", n)), KILLED, NULL);
    }
}

void expect_only_whole_files(const char *wanted)
{
    if (exists("out/config.json"))
        expect_fingerprint("out", wanted);
    for (const char **line = lines_like(fingerprint("out"), "*"); *line; line++)
        expect_text(wanted, *line);
}

void expect_finished(const char *wanted)
{
    expect_fingerprint("out", wanted);
    for (const char **name = list_files("out"); *name; name++)
        cr_assert(!matches("*.@(partial|resume|work)", *name), "%s%s was left behind",
                  current_case(), *name);
}

const char **lines_like(const char *content, const char *glob)
{
    const char **lines = zeroed((strlen(content) + 1) * sizeof *lines), **next = lines;

    for (char *rest = text("%s", content); rest && *rest;) {
        const char *line = strsep(&rest, "\n");
        if (matches(glob, line))
            *next++ = line;
    }
    return lines;
}

size_t count_lines(const char *content, const char *glob)
{
    const char **lines = lines_like(content, glob);
    size_t count = 0;

    while (lines[count])
        count++;
    return count;
}

static bool is_well_formed(json_object *event)
{
    const char *type = string_at(event, "/type");

    if (matches("progress", type))
        return *string_at(event, "/activity") && *string_at(event, "/unit") &&
               number_at(event, "/done") <= number_at(event, "/total") &&
               number_at(event, "/seconds") >= 0;
    if (matches("error", type))
        return *string_at(event, "/message") && count_at(event, "/exit_status") &&
               matches("false", string_at(event, "/ok"));
    return matches("@(note|warning)", type) && *string_at(event, "/message");
}

json_object *events_of(const struct run *run, const char *type)
{
    json_object *events = json_object_new_array();

    for (const char **line = lines_like(run->err, "*"); *line; line++) {
        json_object *event = parse_strict_json(*line, strlen(*line));
        cr_assert(event && is_well_formed(event), "%s: no event: %s", run->command, *line);
        if (matches(type, string_at(event, "/type")))
            json_object_array_add(events, event);
    }
    return events;
}
