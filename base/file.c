#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/text.h"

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

uint64_t bytes_on_disk(const char *path)
{
    struct stat status;
    return lstat(path, &status) ? 0 : (uint64_t)status.st_blocks * 512;
}

int check_writable(const char *folder, struct error *err)
{
    struct arena arena = { 0 };
    const char *existing = nearest_existing(folder, &arena);
    int status = 0;

    if (!is_folder(existing))
        status = refuse(err, "%s: is not a folder; the output needs one", existing);
    else if (access(existing, W_OK | X_OK))
        status = fail_errno(err, "%s: cannot write in this folder", existing);
    arena_free(&arena);
    return status;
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
        /* Another process may make it first. */
        if (mkdir(part, 0777) && !(errno == EEXIST && is_folder(part)))
            status = fail_errno(err, "%s: cannot create the folder", part);
        else
            status = sync_folder(dirname(part), err);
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

static enum lock_outcome set_lock(int fd, int command, short type, uint64_t first, uint64_t count)
{
    struct flock range = {
        .l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)first, .l_len = (off_t)count
    };

    while (fcntl(fd, command, &range))
        if (errno != EINTR)
            return errno == EAGAIN || errno == EACCES || errno == EDEADLK ? LOCK_BUSY
                                                                          : LOCK_UNSUPPORTED;
    return LOCK_TAKEN;
}

enum lock_outcome lock_try(int fd, uint64_t first, uint64_t count)
{
    return set_lock(fd, F_SETLK, F_WRLCK, first, count);
}

enum lock_outcome lock_await(int fd, uint64_t first, uint64_t count)
{
    return set_lock(fd, F_SETLKW, F_WRLCK, first, count);
}

bool lock_named(int fd, const char *path)
{
    struct stat opened, named;

    return lock_try(fd, 0, 0) != LOCK_BUSY && !fstat(fd, &opened) && !stat(path, &named) &&
           opened.st_ino == named.st_ino;
}

void lock_release(int fd, uint64_t first, uint64_t count)
{
    set_lock(fd, F_SETLK, F_UNLCK, first, count);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    remove(path);
    return 0;
}

void remove_folder(const char *path)
{
    enum { OPEN_FOLDERS = 16 };

    nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}
