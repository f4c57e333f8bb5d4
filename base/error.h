/* Failures travel up as a message for the user; only the command line prints them. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

enum blame {
    BLAME_NONE,
    BLAME_SYSTEM, /* the same command may succeed later: a full disk, an I/O error */
    BLAME_INPUT,  /* the files or the options must change first */
};

enum { PROBLEM_BYTES = 4096 };

/* What is wrong, and what to do about it. */
struct problem {
    char text[PROBLEM_BYTES]; /* "cause; remedy", or the cause alone */
    char cause[PROBLEM_BYTES];
};

/* A format reads "cause; remedy". It is the format that is split, at its first semicolon, since
 * the text may hold any name of the user's. */
void problem_format(struct problem *problem, const char *format, va_list args)
    __attribute__((format(printf, 2, 0)));

/* "" if there is none. */
const char *problem_remedy(const struct problem *problem);

struct error {
    enum blame blame;
    bool is_unsupported; /* the input may be sound, but we do not read its kind */
    struct problem first;
    char message[16384]; /* every problem, one on a line */
};

/* Adds a problem, so that one error can list several. */
void error_add(struct error *err, enum blame blame, const char *format, ...) PRINTF_LIKE(3);

/* Appends "<what>: <errno's text>", with a remedy where there is a usual one. */
void error_add_errno(struct error *err, const char *format, ...) PRINTF_LIKE(2);

/* Each of these records a problem and yields -1, which is how a function reports failure. */
#define refuse(err, ...) (error_add(err, BLAME_INPUT, __VA_ARGS__), -1)
#define unsupported_input(err, ...) ((err)->is_unsupported = true, refuse(err, __VA_ARGS__))
#define fail(err, ...) (error_add(err, BLAME_SYSTEM, __VA_ARGS__), -1)
#define fail_errno(err, ...) (error_add_errno(err, __VA_ARGS__), -1)

static inline bool has_error(const struct error *err)
{
    return err->blame != BLAME_NONE;
}
