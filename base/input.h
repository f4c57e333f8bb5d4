/* Files that are read, plain or compressed. */
#pragma once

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
