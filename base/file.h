/* Paths, folders, locks, and writes that survive a crash. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/memory.h"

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

/* The room that removing a file would free; 0 if there is no such file. */
uint64_t bytes_on_disk(const char *path);

/* Fails unless we may create files in the folder, or create the folder. Writes nothing. */
int check_writable(const char *folder, struct error *err);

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

/* Removes a folder and all in it, following no link. Leaves what it cannot remove. */
void remove_folder(const char *path);

/* Locks on single bytes of a file, which work over NFS and end with their process. */
enum lock_outcome {
    LOCK_TAKEN,
    LOCK_BUSY,
    LOCK_UNSUPPORTED /* such as Lustre mounted "noflock" */
};

/* A `count` of 0 means every byte from `first` on. */
enum lock_outcome lock_try(int fd, uint64_t first, uint64_t count);
enum lock_outcome lock_await(int fd, uint64_t first, uint64_t count);
void lock_release(int fd, uint64_t first, uint64_t count);

/* Tries to lock the whole file that was opened as `path`. False if it is busy, or if its last
 * holder has removed or renamed it since. */
bool lock_named(int fd, const char *path);
