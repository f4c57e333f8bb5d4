/* Notes, warnings, errors and progress, on stderr. */
#pragma once

#include <stdio.h>

#include "base/report.h"
#include "formats/json.h"

struct console {
    struct reporter reporter; /* first, so that its callbacks find the rest */
    bool is_quiet, is_json, is_terminal, shows_bar, has_result;
    uint64_t said[32]; /* hashes of the latest messages */
    size_t said_count;
    const char *activity;
    double started, last_shown;
    uint64_t done_at_start;
};

struct console console_make(bool is_json);

/* Takes the progress bar off the screen. */
void console_clear(struct console *console);

/* As JSON, it stands in for the result too, unless there has been one. */
void console_error(struct console *console, const struct error *err, int exit_status);

/* Prints text that may hold names from a checkpoint, with control characters escaped so that
 * the terminal does not obey them. Each line starts with `prefix`. */
void print_lines(FILE *out, const char *prefix, const char *text);

/* Prints a JSON result on stdout, and releases it. */
void print_result(struct console *console, json_object *result);
