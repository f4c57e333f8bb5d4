/* Files that are read, plain or compressed. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>
#include <time.h>

#include "base/error.h"
#include "base/memory.h"

#define COMPRESSED_SUFFIX ".zst"

/* The contents of a file that is elsewhere. An empty local file stands for it. */
struct remote_file {
    uint64_t size;
    struct timespec modified;
    int (*read)(struct remote_file *self, uint64_t offset, void *out, size_t size,
                struct error *err);
};

/* From now on, asks `find` whether an empty file stands for a remote one. */
void input_set_remote_finder(struct remote_file *(*find)(const struct stat *status));

/* A regular file, open for reading; links are followed. */
struct input_file {
    const char *path; /* not owned */
    int fd;
    uint64_t size;
    struct timespec modified;
    /* If it is compressed; then `fd` is -1, and `size` that of its contents. */
    struct seekable *seekable;
    struct remote_file *remote; /* or NULL; else `fd` is -1 too */
};

int input_open(struct input_file *file, const char *path, struct error *err);
void input_close(struct input_file *file);

/* `path`; or, if that is missing and its compressed form is there, the path of that. */
const char *plain_or_compressed(const char *path, struct arena *arena);

/* If the name says that the file is compressed, it reads as its contents do. */
int input_open_shard(struct input_file *file, const char *path, struct error *err);

/* What each thread holds once it reads the files opened so far: 0 if none is compressed. */
uint64_t seekable_thread_bytes(void);
uint64_t seekable_thread_bytes_for(uint64_t frame_bytes);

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
