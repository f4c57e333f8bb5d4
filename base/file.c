#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/seekable.h"
#include "base/text.h"

int input_open(struct input_file *file, const char *path, struct error *err)
{
    struct stat status;

    /* O_NONBLOCK, or a pipe would hang here before it could be refused. */
    *file =
        (struct input_file){ .path = path, .fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) };
    if (file->fd < 0 && errno == ENOENT && path_exists(path))
        return refuse(err, "%s: a link to a file that is missing; download it again", path);
    if (file->fd < 0 && (errno == ENOENT || errno == ENOTDIR))
        return refuse(err, "%s: no such file; check the path", path);
    if (file->fd < 0)
        return fail_errno(err, "%s: cannot open", path);
    if (fstat(file->fd, &status) || !S_ISREG(status.st_mode)) {
        input_close(file);
        return refuse(err, "%s: not a regular file", path);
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

bool path_exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

bool is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool is_contained_path(const char *path)
{
    static const char *const escapes[] = { "", "/*", "..", "../*", "*/..", "*/../*", NULL };
    return !matches_any(path, escapes);
}

const char *without_closing_slashes(const char *path, struct arena *arena)
{
    size_t length = strlen(path);

    while (length > 1 && path[length - 1] == '/')
        length--;
    return arena_copy(arena, path, length);
}

const char *nearest_existing(const char *path, struct arena *arena)
{
    char *part = arena_printf(arena, "%s", path);

    while (!path_exists(part) && !text_is(part, ".") && !text_is(part, "/"))
        part = dirname(part);
    return part;
}

uint64_t free_bytes_at(const char *path)
{
    struct arena arena = { 0 };
    struct statvfs system;
    /* Object stores mounted through FUSE report no size at all. */
    bool is_known = statvfs(nearest_existing(path, &arena), &system) == 0 && system.f_blocks;

    arena_free(&arena);
    return is_known ? (uint64_t)system.f_bavail * system.f_frsize : UINT64_MAX;
}

int make_folders(const char *path, struct error *err)
{
    struct arena arena = { 0 };
    int status = 0;

    for (size_t end = 1; end <= strlen(path) && !status; end++) {
        if (path[end] && path[end] != '/')
            continue;
        char *part = arena_copy(&arena, path, end);
        if (is_folder(part))
            continue;
        status = mkdir(part, 0777) && !is_folder(part)
                     ? fail_errno(err, "%s: cannot create the folder", part)
                     : sync_folder(dirname(part), err);
    }
    arena_free(&arena);
    return status;
}

static int is_real_entry(const struct dirent *entry)
{
    return !text_is(entry->d_name, ".") && !text_is(entry->d_name, "..");
}

const char **list_folder(const char *path, struct arena *arena, struct error *err)
{
    struct dirent **entries;
    int count = scandir(path, &entries, is_real_entry, alphasort); /* bytewise in the C locale */

    if (count < 0) {
        error_add_errno(err, "%s: cannot list the folder", path);
        return NULL;
    }
    const char **names = arena_allocate(arena, count + 1, sizeof *names);
    for (int i = 0; i < count; i++) {
        names[i] = arena_printf(arena, "%s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

int write_at(int fd, uint64_t offset, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(fd, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (put == 0)
            errno = ENOSPC;
        if (put > 0)
            done += put;
        else if (errno != EINTR)
            return -1;
    }
    return 0;
}

int sync_and_evict(int fd)
{
    if (fsync(fd))
        return -1;
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    return 0;
}

int sync_folder(const char *path, struct error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int status = 0;

    /* EINVAL: some network and FUSE file systems have no way to sync a folder. */
    if (fd < 0 || (fsync(fd) && errno != EINVAL))
        status = fail_errno(err, "%s: cannot sync the folder", path);
    if (fd >= 0)
        close(fd);
    return status;
}

int rename_durably(const char *from, const char *to, struct error *err)
{
    if (rename(from, to))
        return fail_errno(err, "%s: cannot move into place", to);
    char *copy = must(strdup(to));
    int status = sync_folder(dirname(copy), err);
    free(copy);
    return status;
}

int replace_file(const char *path, const char *temporary, const void *bytes, size_t size,
                 struct error *err)
{
    if (remove_file(temporary, err))
        return -1;
    int fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    int status = 0;

    if (fd < 0 || write_at(fd, 0, bytes, size) || fsync(fd))
        status = fail_errno(err, "%s: cannot write", path);
    if (fd >= 0 && close(fd) && !status)
        status = fail_errno(err, "%s: cannot write", path);
    if (status || rename_durably(temporary, path, err)) {
        unlink(temporary);
        return -1;
    }
    return 0;
}

int remove_file(const char *path, struct error *err)
{
    if (unlink(path) && errno != ENOENT)
        return fail_errno(err, "%s: cannot remove", path);
    return 0;
}
