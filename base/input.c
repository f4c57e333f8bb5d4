#include "base/input.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/seekable.h"
#include "base/text.h"

static int refuse_broken_link(const char *path, struct error *err)
{
    char target[PATH_MAX] = "";

    if (readlink(path, target, sizeof target - 1) < 0)
        return fail_errno(err, "%s: cannot open", path);
    return refuse(err,
                  "%s: a link to a file that is missing, %s; restore or mount that file, or copy "
                  "the original folder with `cp -rL`, which follows links",
                  path, target);
}

int input_open(struct input_file *file, const char *path, struct error *err)
{
    struct stat status;

    /* O_NONBLOCK, or a pipe would hang here before it could be refused. */
    *file =
        (struct input_file){ .path = path, .fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) };
    if (file->fd < 0 && errno == ENOENT && path_exists(path))
        return refuse_broken_link(path, err);
    if (file->fd < 0 && (errno == ENOENT || errno == ENOTDIR))
        return refuse(err, "%s: no such file; check the path", path);
    if (file->fd < 0)
        return fail_errno(err, "%s: cannot open", path);
    if (fstat(file->fd, &status) || !S_ISREG(status.st_mode)) {
        input_close(file);
        return refuse(err, "%s: not a regular file; give a file, and not a folder or a pipe", path);
    }
    file->size = status.st_size;
    file->modified = status.st_mtim;
    return 0;
}

void input_close(struct input_file *file)
{
    if (file->path && file->fd >= 0)
        close(file->fd);
    seekable_close(file->seekable);
    file->fd = -1;
    file->seekable = NULL;
}

int input_fault(const struct input_file *file, uint64_t offset, struct error *err)
{
    int cause = errno;
    struct stat status;

    if (fstat(file->fd, &status) == 0 && (uint64_t)status.st_size <= offset)
        return fail(err,
                    "%s: cannot read at offset %" PRIu64 ": the file was cut short while in use; "
                    "restore it, then run the same command again",
                    file->path, offset);
    errno = cause;
    return fail_errno(err, "%s: cannot read at offset %" PRIu64, file->path, offset);
}

int input_read(const struct input_file *file, uint64_t offset, void *out, size_t size,
               struct error *err)
{
    if (file->seekable)
        return seekable_read(file->seekable, offset, out, size, err);
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file->fd, (char *)out + done, size - done, (off_t)(offset + done));
        if (got == 0)
            errno = EIO;
        if (got > 0)
            done += got;
        else if (errno != EINTR)
            return input_fault(file, offset + done, err);
    }
    return 0;
}

void input_advise(const struct input_file *file, uint64_t begin, uint64_t end, int advice)
{
    /* Linux cuts each request to read ahead down to the device's usual size, often this. */
    uint64_t step = advice == POSIX_FADV_WILLNEED ? 128 * KIB : end - begin;

    if (file->seekable)
        seekable_advise(file->seekable, begin, end, advice);
    else
        for (uint64_t at = begin; at < end; at += step)
            posix_fadvise(file->fd, (off_t)at, (off_t)MIN(step, end - at), advice);
}

int input_check_unchanged(const struct input_file *file, struct error *err)
{
    struct stat now;

    if (file->seekable)
        file = seekable_stored(file->seekable);
    if (fstat(file->fd, &now))
        return fail_errno(err, "%s", file->path);
    if ((uint64_t)now.st_size < file->size)
        return input_fault(file, now.st_size, err);
    if ((uint64_t)now.st_size != file->size || now.st_mtim.tv_sec != file->modified.tv_sec ||
        now.st_mtim.tv_nsec != file->modified.tv_nsec)
        return fail(err, "%s: changed while in use; run the command again once it is complete",
                    file->path);
    return 0;
}

char *read_whole_file(const char *path, uint64_t limit, size_t *size, struct error *err)
{
    struct input_file file;
    char *bytes = NULL;

    if (input_open(&file, path, err))
        return NULL;
    if (file.size > limit) {
        error_add(err, BLAME_INPUT, "%s: %s is over the limit of %s for such a file", path,
                  size_text(file.size).text, size_text(limit).text);
    } else {
        *size = file.size;
        bytes = allocate(file.size + 1, 1);
        if (input_read(&file, 0, bytes, file.size, err)) {
            free(bytes);
            bytes = NULL;
        }
    }
    input_close(&file);
    return bytes;
}
