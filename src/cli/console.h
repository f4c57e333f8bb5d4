/* Notes, warnings, errors and progress, on stderr. */
#pragma once

#include <stdio.h>

#include "base/report.h"
#include "formats/json.h"

struct console {
    struct reporter reporter; /* first, so that its callbacks find the rest */
    bool is_quiet, is_terminal, shows_bar;
    uint64_t said[32]; /* hashes of the latest messages */
    size_t said_count;
    const char *activity;
    double started, last_shown;
    uint64_t done_at_start;
};

struct console console_make(bool is_quiet);

/* Takes the progress bar off the screen. */
void console_clear(struct console *console);
void console_error(struct console *console, const struct error *err);

/* Prints text that may hold names from a checkpoint, with control characters escaped so that
 * the terminal does not obey them. Each line starts with `prefix`. */
void print_lines(FILE *out, const char *prefix, const char *text);

/* Prints a JSON result on stdout, and releases it. */
void print_result(json_object *result);
