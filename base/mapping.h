/* A bounded, moving view of input files: mapped, or read where the file system will not map. */
#pragma once

#include "base/input.h"

/* One thread's. Zero it and set `span`, the bytes that it takes in at a time. */
struct mapping {
    size_t span;

    /* Each mapping takes a lock of the whole process, and each unmapping interrupts every core that
     * runs it. Reading into one buffer does neither. */
    bool prefers_copy;

    const struct input_file *file;
    uint64_t offset;
    size_t size;
    uint8_t *bytes;
    size_t capacity; /* of `bytes`, if they are a copy; else 0 */
};

/* The most memory that a mapping holds, beyond the larger of `span` and a request. */
#define MAPPING_SLACK (128 * KIB)

/* Returns the `size` bytes at `offset`, valid until the next call; NULL on failure. Looks ahead
 * no further than `end`. The bytes may be touched only under a guard. */
const uint8_t *mapping_view(struct mapping *mapping, const struct input_file *file, uint64_t offset,
                            size_t size, uint64_t end, struct error *err);

void mapping_release(struct mapping *mapping);

/* Runs `touch(context)`. If it faults on a page of one of the mappings, that is an error with
 * file and offset instead of death by SIGBUS; so `touch` must hold nothing while it reads them. */
int mapping_guard(const struct mapping *mappings, size_t count, int (*touch)(void *), void *context,
                  struct error *err);
