/* The picks of a mixture's router, sorted by expert. Threads may run several experts at once, but
 * add their outputs in the queue's order: float sums then give the same bits for any team. */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "quant/routing.h"

/* The router's record of a pick, and its entry in the queue. */
enum { BYTES_PER_PICK = sizeof(struct pick) + sizeof(uint32_t) + sizeof(float) };

struct expert_queue {
    size_t experts;
    size_t *starts; /* expert e has the entries from starts[e] up to starts[e + 1] */
    uint32_t *tokens;
    float *weights;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    size_t next_expert, added_entries;
    size_t failed_expert; /* the first; `experts` if none */
    struct error *err;
};

/* The error of the first expert that fails goes to `err`. */
void expert_queue_open(struct expert_queue *queue, const struct routing *routing,
                       const struct pick *picks, size_t tokens, struct error *err);

/* Returns -1 if an expert failed. */
int expert_queue_close(struct expert_queue *queue);

/* False if there is none left, or one has failed. */
bool expert_queue_take(struct expert_queue *queue, size_t *expert);
void expert_queue_fail(struct expert_queue *queue, size_t expert, const struct error *why);

/* Waits until all entries before this one are added. False if they never will be. */
bool expert_queue_await(struct expert_queue *queue, size_t entry);
void expert_queue_advance(struct expert_queue *queue, size_t entries);
