#include "base/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { NAMES_SHOWN = 8, NAME_BYTES = 200, TAIL_BYTES = 32 };

__attribute__((format(printf, 3, 0))) static void
report(struct reporter *reporter, enum report_level level, const char *format, va_list args)
{
    char text[4096];

    vsnprintf(text, sizeof text, format, args);
    reporter->message(reporter, level, text);
}

void report_note(struct reporter *reporter, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    report(reporter, REPORT_NOTE, format, args);
    va_end(args);
}

void report_warning(struct reporter *reporter, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    report(reporter, REPORT_WARNING, format, args);
    va_end(args);
}

void name_list_add(struct name_list *list, const char *name)
{
    char *end = list->text + list->length;
    size_t room = sizeof list->text - list->length;

    list->count++;
    if (list->shown < NAMES_SHOWN && room > NAME_BYTES + TAIL_BYTES) {
        list->length += snprintf(end, room, "%s%.*s", list->shown ? ", " : "", NAME_BYTES, name);
        list->shown++;
    } else {
        snprintf(end, room, " and %zu more", list->count - list->shown);
    }
}

static void ignore_message(struct reporter *reporter, enum report_level level, const char *text)
{
    (void)reporter, (void)level, (void)text;
}

struct reporter silent_reporter = { .message = ignore_message };
