#include "src/cli/console.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/host.h"
#include "base/text.h"

#define FULL_BAR "##############################"
#define EMPTY_BAR ".............................."
#define CLEAR_LINE "\r\033[K"

void print_lines(FILE *out, const char *prefix, const char *text)
{
    fputs(prefix, out);
    for (const char *at = text; *at; at += MAX(control_size(at), 1)) {
        if (*at == '\n')
            fprintf(out, "\n%s", prefix);
        else if (control_size(at))
            fprintf(out, "\\x%02x", (unsigned char)at[control_size(at) - 1]);
        else
            fputc(*at, out);
    }
    fputc('\n', out);
}

void print_field(const char *label, const char *format, ...)
{
    char prefix[64], *text;
    va_list args;

    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    snprintf(prefix, sizeof prefix, "  %-12s ", label);
    print_lines(stdout, prefix, must(length < 0 ? NULL : text));
    free(text);
}

void end_with_bar(double share)
{
    int width = isatty(STDOUT_FILENO) ? (int)lround(share * (double)strlen(FULL_BAR)) : 0;

    printf("%s%.*s\n", width ? "  " : "", width, FULL_BAR);
}

static void clear_bar(struct console *console)
{
    if (console->shows_bar)
        fputs(CLEAR_LINE, stderr);
    fflush(stderr);
    console->shows_bar = false;
}

json_object *console_begin_result(struct console *console)
{
    clear_bar(console);
    if (console->is_json)
        console->result = must(json_object_new_object());
    return console->result;
}

static json_object *event_of(const char *type, const char *message)
{
    json_object *event = must(json_object_new_object());

    json_set_string(event, "type", type);
    if (message)
        json_set_text(event, "message", message);
    return event;
}

static void print_event(json_object *event)
{
    fprintf(stderr, "%s\n", json_compact(event));
    json_object_put(event);
}

static int print_error(struct console *console, const struct error *err)
{
    int exit_status = err->blame == BLAME_INPUT ? EXIT_BAD_INPUT : EXIT_FAILURE;

    clear_bar(console);
    if (!console->is_json) {
        print_lines(stderr, "requant: error: ", err->message);
        return exit_status;
    }
    json_object *event = event_of("error", err->message);
    json_set_flag(event, "ok", false);
    json_set_integer(event, "exit_status", exit_status);
    if (!console->result)
        puts(json_compact(event));
    print_event(event);
    return exit_status;
}

int console_finish(struct console *console, int status, struct error *err)
{
    if (console->result)
        puts(json_compact(console->result));
    if (fflush(stdout) && !status)
        status = fail_errno(err, "cannot print the result");
    if (ferror(stdout) && !status) /* an earlier write failed, and its errno is gone */
        status = fail(err, "cannot print the result; check the file or pipe that it goes to");
    int exit_status = status ? print_error(console, err) : EXIT_SUCCESS;
    json_object_put(console->result);
    return exit_status;
}

/* A job that plans before calibration and again after it has the same things to say. */
static bool is_repeat(struct console *console, const char *text)
{
    uint64_t hash = XXH3_64bits(text, strlen(text));

    for (size_t i = 0; i < COUNT_OF(console->said); i++)
        if (console->said[i] == hash)
            return true;
    console->said[console->said_count++ % COUNT_OF(console->said)] = hash;
    return false;
}

static void print_message(struct reporter *reporter, enum report_level level, const char *text)
{
    struct console *console = (struct console *)reporter;

    if ((console->is_quiet && level == REPORT_NOTE) || is_repeat(console, text))
        return;
    clear_bar(console);
    if (console->is_json)
        print_event(event_of(level == REPORT_NOTE ? "note" : "warning", text));
    else
        print_lines(stderr, level == REPORT_NOTE ? "requant: note: " : "requant: warning: ", text);
}

/* "1.20 GiB of 4.00 GiB, 850 MiB/s, 3.4 s left" */
static void describe(char *text, size_t size, const struct progress *progress, double rate)
{
    int used = progress->unit ? snprintf(text, size, "%" PRIu64 " of %" PRIu64 " %s",
                                         progress->done, progress->total, progress->unit)
                              : snprintf(text, size, "%s of %s", size_text(progress->done).text,
                                         size_text(progress->total).text);
    if (rate > 0 && !progress->unit)
        used += snprintf(text + used, size - used, ", %s/s", size_text((uint64_t)rate).text);
    if (rate > 0)
        snprintf(text + used, size - used, ", %s left",
                 duration_text((double)(progress->total - progress->done) / rate).text);
}

/* The line must not wrap, or the next one could not replace it. */
static void draw_bar(const char *activity, double share, const char *details)
{
    struct winsize screen = { 0 };
    char line[768];

    ioctl(STDERR_FILENO, TIOCGWINSZ, &screen);
    int columns = screen.ws_col ? screen.ws_col : 80;
    int width = MAX(MIN(columns - (int)strlen(activity) - 64, (int)strlen(FULL_BAR)), 8);
    int filled = (int)(share * width);
    snprintf(line, sizeof line, "%s [%.*s%.*s] %3d%%  %s", activity, filled, FULL_BAR,
             width - filled, EMPTY_BAR, (int)(100 * share), details);
    fprintf(stderr, CLEAR_LINE "%.*s", columns - 1, line);
    fflush(stderr);
}

static void print_progress_event(const struct progress *progress, double seconds)
{
    json_object *event = event_of("progress", NULL);

    json_set_string(event, "activity", progress->activity);
    json_set_string(event, "unit", progress->unit ? progress->unit : "bytes");
    json_set_count(event, "done", progress->done);
    json_set_count(event, "total", progress->total);
    json_set_number(event, "seconds", seconds);
    print_event(event);
}

static void print_progress(struct reporter *reporter, const struct progress *progress)
{
    struct console *console = (struct console *)reporter;
    bool is_new = progress->activity != console->activity;
    double now = host_seconds();
    char details[512];

    if (is_new) {
        console->activity = progress->activity;
        console->started = now;
        console->done_at_start = progress->done;
    }
    /* A log gets lines often at first, and one a minute in the long run. */
    double elapsed = now - console->started;
    double interval = console->is_terminal ? 0.1 : MIN(MAX(elapsed / 5, 2), 60);
    /* A program that reads JSON gets every layer, and the end. */
    bool is_awaited = console->is_json && (progress->unit || progress->done == progress->total);
    if (console->is_quiet || (!is_new && !is_awaited && now - console->last_shown < interval))
        return;
    console->last_shown = now;
    if (console->is_json) {
        print_progress_event(progress, elapsed);
        return;
    }

    double share = (double)progress->done / (double)MAX(progress->total, 1);
    describe(details, sizeof details, progress,
             is_new ? 0 : (double)(progress->done - console->done_at_start) / elapsed);
    if (console->is_terminal)
        draw_bar(progress->activity, share, details);
    else
        fprintf(stderr, "requant: %s: %d%%, %s\n", progress->activity, (int)(100 * share), details);
    console->shows_bar = console->is_terminal;
}

static void show_message(struct reporter *reporter, enum report_level level, const char *text)
{
    flockfile(stderr);
    print_message(reporter, level, text);
    funlockfile(stderr);
}

static void show_progress(struct reporter *reporter, const struct progress *progress)
{
    flockfile(stderr);
    print_progress(reporter, progress);
    funlockfile(stderr);
}

struct console console_make(bool is_json)
{
    return (struct console){ .reporter = { show_message, show_progress },
                             .is_json = is_json,
                             .is_terminal = !is_json && isatty(STDERR_FILENO) &&
                                            !text_is(getenv("TERM"), "dumb") };
}
