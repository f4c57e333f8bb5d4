#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { LINE_BYTES = 4096 };

static const char more[] = "\n... and more";

static void add_line(struct error *err, enum blame blame, const char *line)
{
    size_t used = has_error(err) ? strlen(err->message) : 0;
    size_t room = sizeof err->message - used;

    if (!has_error(err))
        err->blame = blame;
    if (used >= strlen(more) && strcmp(err->message + used - strlen(more), more) == 0)
        return;
    if (1 + strlen(line) + sizeof more <= room)
        snprintf(err->message + used, room, "%s%s", used ? "\n" : "", line);
    else
        snprintf(err->message + used, room, "%s", more);
}

void error_add(struct error *err, enum blame blame, const char *format, ...)
{
    char line[LINE_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    add_line(err, blame, line);
}

static const char *remedy_for(int code)
{
    switch (code) {
    case ENOSPC:
    case EDQUOT:
        return "; free some space, then run the same command again";
    case EFBIG:
        return "; raise the file-size limit (ulimit -f), or use a smaller --max-shard-size";
    case EMFILE:
        return "; raise the open-file limit (ulimit -n)";
    case EACCES:
    case EPERM:
        return "; check its owner and permissions";
    case EROFS:
        return "; choose another disk, or mount this one for writing";
    case EIO:
    case ESTALE:
        return "; check the disk or the mount, then run the same command again";
    default:
        return "";
    }
}

void error_add_errno(struct error *err, const char *format, ...)
{
    int code = errno;
    char what[LINE_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(what, sizeof what, format, args);
    va_end(args);
    error_add(err, BLAME_SYSTEM, "%s: %s%s", what, strerror(code), remedy_for(code));
}
