#include "src/model/expert_queue.h"

#include <stdlib.h>

#include "base/memory.h"

/* A counting sort. */
void expert_queue_open(struct expert_queue *queue, const struct routing *routing,
                       const struct pick *picks, size_t tokens, struct error *err)
{
    size_t count = tokens * routing->top_k;
    size_t *starts = allocate(routing->experts + 2, sizeof *starts);
    size_t *ends = starts + 1; /* each begins as its expert's start, and grows to its end */

    *queue = (struct expert_queue){ .experts = routing->experts,
                                    .starts = starts,
                                    .tokens = allocate(count, sizeof(uint32_t)),
                                    .weights = allocate(count, sizeof(float)),
                                    .failed_expert = routing->experts,
                                    .err = err };
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->changed, NULL);
    for (size_t i = 0; i < count; i++)
        ends[picks[i].expert + 1]++;
    for (size_t expert = 0; expert < routing->experts; expert++)
        ends[expert + 1] += ends[expert];
    for (size_t i = 0; i < count; i++) {
        size_t entry = ends[picks[i].expert]++;
        queue->tokens[entry] = (uint32_t)(i / routing->top_k);
        queue->weights[entry] = picks[i].weight;
    }
}

int expert_queue_close(struct expert_queue *queue)
{
    pthread_mutex_destroy(&queue->lock);
    pthread_cond_destroy(&queue->changed);
    free(queue->starts);
    free(queue->tokens);
    free(queue->weights);
    return queue->failed_expert < queue->experts ? -1 : 0;
}

bool expert_queue_take(struct expert_queue *queue, size_t *expert)
{
    pthread_mutex_lock(&queue->lock);
    *expert = queue->next_expert++;
    bool is_wanted = *expert < queue->failed_expert;
    pthread_mutex_unlock(&queue->lock);
    return is_wanted;
}

void expert_queue_fail(struct expert_queue *queue, size_t expert, const struct error *why)
{
    pthread_mutex_lock(&queue->lock);
    if (expert < queue->failed_expert) {
        queue->failed_expert = expert;
        *queue->err = *why;
    }
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}

bool expert_queue_await(struct expert_queue *queue, size_t entry)
{
    pthread_mutex_lock(&queue->lock);
    while (queue->added_entries != entry && entry < queue->starts[queue->failed_expert])
        pthread_cond_wait(&queue->changed, &queue->lock);
    bool is_due = queue->added_entries == entry;
    pthread_mutex_unlock(&queue->lock);
    return is_due;
}

void expert_queue_advance(struct expert_queue *queue, size_t entries)
{
    pthread_mutex_lock(&queue->lock);
    queue->added_entries += entries;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}
