#include "src/model/expert_queue.h"

#include <stdlib.h>

#include "base/memory.h"

/* A counting sort. */
struct expert_queue expert_queue_make(const struct routing *routing, const struct pick *picks,
                                      size_t tokens)
{
    size_t count = tokens * routing->top_k;
    struct expert_queue queue = { routing->experts, allocate(routing->experts + 2, sizeof(size_t)),
                                  allocate(count, sizeof(uint32_t)),
                                  allocate(count, sizeof(float)) };
    size_t *ends = queue.starts + 1; /* each begins as its expert's start, and grows to its end */

    for (size_t i = 0; i < count; i++)
        ends[picks[i].expert + 1]++;
    for (size_t expert = 0; expert < routing->experts; expert++)
        ends[expert + 1] += ends[expert];
    for (size_t i = 0; i < count; i++) {
        size_t entry = ends[picks[i].expert]++;
        queue.tokens[entry] = (uint32_t)(i / routing->top_k);
        queue.weights[entry] = picks[i].weight;
    }
    return queue;
}

void expert_queue_free(struct expert_queue *queue)
{
    free(queue->starts);
    free(queue->tokens);
    free(queue->weights);
}

size_t expert_queue_wave_end(const struct expert_queue *queue, size_t first, size_t entries)
{
    size_t end = first;

    while (end < queue->experts && queue->starts[end + 1] - queue->starts[first] <= entries)
        end++;
    return end;
}
