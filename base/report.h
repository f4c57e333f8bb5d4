/* How running code tells the user something without printing. */
#pragma once

#include <stdint.h>

#include "base/error.h"

enum report_level { REPORT_NOTE, REPORT_WARNING };

struct progress {
    const char *activity; /* "writing" */
    const char *unit;     /* plural; NULL for bytes */
    uint64_t done, total;
};

/* Any thread may call these. */
struct reporter {
    void (*message)(struct reporter *self, enum report_level level, const char *text);
    void (*progress)(struct reporter *self, const struct progress *progress);
};

/* For work that is done only to look at its result. */
extern struct reporter silent_reporter;

void report_note(struct reporter *reporter, const char *format, ...) PRINTF_LIKE(2);
void report_warning(struct reporter *reporter, const char *format, ...) PRINTF_LIKE(2);

/* Collects names for one line of a message: "a, b, c and 12 more". Starts zeroed. */
struct name_list {
    size_t count, shown, length;
    char text[640];
};

void name_list_add(struct name_list *list, const char *name);
