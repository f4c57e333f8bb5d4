/* Notes, warnings, errors and progress on stderr, and the result on stdout. */
#pragma once

#include <stdio.h>

#include "base/report.h"
#include "formats/json.h"

enum { EXIT_BAD_INPUT = 2 };

struct console {
    struct reporter reporter; /* first, so that its callbacks find the rest */
    bool is_quiet, is_json, is_terminal, shows_bar;
    json_object *result;
    uint64_t said[32]; /* hashes of the latest messages */
    size_t said_count;
    const char *activity;
    double started, last_shown;
    uint64_t done_at_start;
};

struct console console_make(bool is_json);

/* Takes the progress bar off the screen. With --json, returns the object to fill with the result.
 * Otherwise returns NULL, and the caller prints text. */
json_object *console_begin_result(struct console *console);

/* Prints any JSON result, and the error if `status` is not 0. As JSON, an error stands in for a
 * missing result too. Returns the exit status. */
int console_finish(struct console *console, int status, struct error *err);

/* Prints text that may hold names from a checkpoint, with control characters escaped so that
 * the terminal does not obey them. Each line starts with `prefix`. */
void print_lines(FILE *out, const char *prefix, const char *text);

/* A line of a summary on stdout, escaped likewise. The label may be "". */
void print_field(const char *label, const char *format, ...) PRINTF_LIKE(2);

/* Ends a line on stdout. A terminal also gets a bar for `share`, which is from 0 to 1. */
void end_with_bar(double share);
