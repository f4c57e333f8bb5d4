/* A file that many threads write in windows: past the page cache if possible, or compressed. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/seekable.h"

struct output {
    const char *path;  /* the temporary name */
    const char *label; /* the final name, for messages */
    uint64_t size;     /* before any compression */
    int fd;            /* -1 unless it is open */
    atomic_bool is_direct;

    /* Threads compress in parallel, but where a frame goes is known only once all before it have
     * their sizes. */
    struct frame_size *frames; /* one for each window; NULL unless it is compressed */
    pthread_mutex_t lock;
    pthread_cond_t turn;
    uint64_t placed, end; /* frames so far, and their bytes */
    bool is_broken;
};

/* How long the file is while it is being written. */
uint64_t output_padded_size(uint64_t size);

/* Touches no file. Releasing removes one that was created and not finished. */
void output_init(struct output *output, const char *path, const char *label, uint64_t size,
                 bool is_compressed);
void output_release(struct output *output);

/* Creates it and reserves its space. */
int output_create(struct output *output, struct error *err);

/* `bytes` is a window buffer, with room for padding. After output_break(), this may fail and leave
 * `err` empty. */
int output_write(struct output *output, uint64_t window, uint8_t *bytes, size_t size,
                 struct compressor *compressor, struct error *err);

/* For a thread that cannot bring its window, so that none waits for that. */
void output_break(struct output *output);

/* Makes it durable and closes it. */
int output_finish(struct output *output, struct error *err);
