/* Files that are read, folders, and writes that survive a crash. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include "base/error.h"
#include "base/memory.h"

/* A regular file, open for reading; links are followed. */
struct input_file {
    const char *path; /* not owned */
    int fd;
    uint64_t size;
    struct timespec modified;
    struct seekable
        *seekable; /* if it is compressed; then `fd` is -1, and `size` that of its contents */
};

int input_open(struct input_file *file, const char *path, struct error *err);
void input_close(struct input_file *file);

/* Reads exactly `size` bytes. */
int input_read(const struct input_file *file, uint64_t offset, void *out, size_t size,
               struct error *err);

/* posix_fadvise() for the bytes from `begin` to `end`. */
void input_advise(const struct input_file *file, uint64_t begin, uint64_t end, int advice);

/* Records that the byte at `offset` could not be read, and why; errno is the cause unless the
 * file has been cut short. */
int input_fault(const struct input_file *file, uint64_t offset, struct error *err);

/* Fails if the size or the modification time is no longer what it was on opening. */
int input_check_unchanged(const struct input_file *file, struct error *err);

/* Reads a file of at most `limit` bytes into a string that the caller frees. NULL on failure. */
char *read_whole_file(const char *path, uint64_t limit, size_t *size, struct error *err);

/* Whether the name is taken, if only by a broken link. */
bool path_exists(const char *path);
bool is_folder(const char *path);

/* Whether a relative path is sure to stay below the folder that it is joined to. */
bool is_contained_path(const char *path);

const char *without_closing_slashes(const char *path, struct arena *arena);

/* `path` if it exists, or else the longest leading part of it that does. */
const char *nearest_existing(const char *path, struct arena *arena);

/* Where `path` is or would be; UINT64_MAX if the file system does not say. */
uint64_t free_bytes_at(const char *path);

/* Creates a folder and any missing parents, durably. */
int make_folders(const char *path, struct error *err);

/* The names in a folder, sorted bytewise and ending in NULL. NULL on failure. */
const char **list_folder(const char *path, struct arena *arena, struct error *err);

/* Writes all `size` bytes; -1 and errno otherwise. */
int write_at(int fd, uint64_t offset, const void *bytes, size_t size);

/* Makes a file durable, and takes it out of the page cache; -1 and errno otherwise. */
int sync_and_evict(int fd);

/* Renames, and makes the new name durable. */
int rename_durably(const char *from, const char *to, struct error *err);
int sync_folder(const char *path, struct error *err);

/* Leaves `path` either as it was or whole with the new bytes, going through `temporary`. */
int replace_file(const char *path, const char *temporary, const void *bytes, size_t size,
                 struct error *err);

/* Succeeds if there is no such file. */
int remove_file(const char *path, struct error *err);
