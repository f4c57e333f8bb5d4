/* The frames of a compressed file. Threads compress in parallel, but where a frame goes is known
 * only once all before it have their sizes. */
#pragma once

#include <pthread.h>

#include "base/seekable.h"

struct frame_queue {
    pthread_mutex_t lock;
    pthread_cond_t turn;
    struct frame_size *sizes;
    uint64_t placed, end; /* frames so far, and their bytes */
    bool is_broken;
};

void frames_open(struct frame_queue *queue, uint64_t count);
void frames_close(struct frame_queue *queue);

/* Waits for the frames before this one. False if one of them will never come. */
bool frames_place(struct frame_queue *queue, uint64_t index, struct frame_size size,
                  uint64_t *offset);

/* For a thread that cannot bring its frame. */
void frames_break(struct frame_queue *queue);
