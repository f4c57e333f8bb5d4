#include "base/error.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

void problem_format(struct problem *problem, const char *format, va_list args)
{
    char cause_format[PROBLEM_BYTES];
    va_list again;

    snprintf(cause_format, sizeof cause_format, "%s", format);
    cause_format[strcspn(cause_format, ";")] = '\0';
    va_copy(again, args);
    vsnprintf(problem->text, sizeof problem->text, format, args);
    vsnprintf(problem->cause, sizeof problem->cause, cause_format, again);
    va_end(again);
}

const char *problem_remedy(const struct problem *problem)
{
    const char *rest = problem->text + strlen(problem->cause);
    return rest + strspn(rest, "; ");
}

static void add_line(char *message, size_t size, const char *line)
{
    static const char more[] = "\n... and more";
    size_t used = strlen(message), room = size - used;

    if (used >= strlen(more) && strcmp(message + used - strlen(more), more) == 0)
        return;
    if (1 + strlen(line) + sizeof more <= room)
        snprintf(message + used, room, "%s%s", used ? "\n" : "", line);
    else
        snprintf(message + used, room, "%s", more);
}

void error_add(struct error *err, enum blame blame, const char *format, ...)
{
    struct problem problem;
    va_list args;

    va_start(args, format);
    problem_format(&problem, format, args);
    va_end(args);
    if (!has_error(err)) {
        err->blame = blame;
        err->first = problem;
        err->message[0] = '\0';
    }
    add_line(err->message, sizeof err->message, problem.text);
}

static const char *remedy_for(int code)
{
    switch (code) {
    case ENOSPC:
    case EDQUOT:
        return "free some space, then run the same command again";
    case EFBIG:
        return "raise the file-size limit (ulimit -f), or use a smaller --max-shard-size";
    case EMFILE:
        return "raise the open-file limit (ulimit -n)";
    case EACCES:
    case EPERM:
        return "check its owner and permissions";
    case EROFS:
        return "choose another disk, or mount this one for writing";
    case EIO:
    case ESTALE:
        return "check the disk or the mount, then run the same command again";
    default:
        return NULL;
    }
}

void error_add_errno(struct error *err, const char *format, ...)
{
    int code = errno;
    char what[PROBLEM_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(what, sizeof what, format, args);
    va_end(args);
    if (remedy_for(code))
        error_add(err, BLAME_SYSTEM, "%s: %s; %s", what, strerror(code), remedy_for(code));
    else
        error_add(err, BLAME_SYSTEM, "%s: %s", what, strerror(code));
}
