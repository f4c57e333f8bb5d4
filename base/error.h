/* Failures travel up as a message for the user; only the command line prints them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

enum blame {
    BLAME_NONE,
    BLAME_SYSTEM, /* the same command may succeed later: a full disk, an I/O error */
    BLAME_INPUT,  /* the files or the options must change first */
};

struct error {
    enum blame blame;
    bool is_unsupported; /* the input may be sound, but we do not read its kind */
    char message[16384];
};

/* Appends a line to the message, so that one error can list several problems. */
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
