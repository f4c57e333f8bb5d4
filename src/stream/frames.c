#include "src/stream/frames.h"

#include <stdlib.h>

void frames_open(struct frame_queue *queue, uint64_t count)
{
    *queue = (struct frame_queue){ .sizes = allocate(count, sizeof *queue->sizes) };
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->turn, NULL);
}

void frames_close(struct frame_queue *queue)
{
    pthread_mutex_destroy(&queue->lock);
    pthread_cond_destroy(&queue->turn);
    free(queue->sizes);
}

bool frames_place(struct frame_queue *queue, uint64_t index, struct frame_size size,
                  uint64_t *offset)
{
    pthread_mutex_lock(&queue->lock);
    while (queue->placed != index && !queue->is_broken)
        pthread_cond_wait(&queue->turn, &queue->lock);
    bool is_placed = !queue->is_broken;
    if (is_placed) {
        *offset = queue->end;
        queue->sizes[queue->placed++] = size;
        queue->end += size.compressed;
        pthread_cond_broadcast(&queue->turn);
    }
    pthread_mutex_unlock(&queue->lock);
    return is_placed;
}

void frames_break(struct frame_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->is_broken = true;
    pthread_cond_broadcast(&queue->turn);
    pthread_mutex_unlock(&queue->lock);
}
