/* Locks on single bytes of a file, which work over NFS and end with their process. */
#pragma once

#include <stdint.h>

enum lock_outcome {
    LOCK_TAKEN,
    LOCK_BUSY,
    LOCK_UNSUPPORTED /* such as Lustre mounted "noflock" */
};

/* A `count` of 0 means every byte from `first` on. */
enum lock_outcome lock_try(int fd, uint64_t first, uint64_t count);
enum lock_outcome lock_await(int fd, uint64_t first, uint64_t count);
void lock_release(int fd, uint64_t first, uint64_t count);
