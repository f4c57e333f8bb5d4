/* A file that is written in windows by many threads, past the page cache if possible. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/error.h"

struct output {
    const char *path;  /* the temporary name */
    const char *label; /* the final name, for messages */
    uint64_t size;     /* 0 if it is compressed, and so not known */
    int fd;
    atomic_bool is_direct;
};

/* How long the file is while it is being written. */
uint64_t output_padded_size(uint64_t size);

/* Creates it and reserves its space. On success, finish it or discard it. */
int output_create(struct output *output, const char *path, const char *label, uint64_t size,
                  struct error *err);

/* If the size is known, `bytes` is a window buffer, with room for padding. */
int output_write(struct output *output, uint64_t offset, uint8_t *bytes, size_t size,
                 struct error *err);

/* Makes it durable and closes it; discards it on failure. */
int output_finish(struct output *output, struct error *err);
void output_discard(struct output *output);
