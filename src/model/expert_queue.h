/* The picks of a mixture's router, sorted by expert and then by token. Outputs are added in this
 * order, so that float sums give the same bits for any team. */
#pragma once

#include "quant/routing.h"

/* The router's record of a pick, and its entry in the queue. */
enum { BYTES_PER_PICK = sizeof(struct pick) + sizeof(uint32_t) + sizeof(float) };

struct expert_queue {
    size_t experts;
    size_t *starts; /* expert e has the entries from starts[e] up to starts[e + 1] */
    uint32_t *tokens;
    float *weights;
};

struct expert_queue expert_queue_make(const struct routing *routing, const struct pick *picks,
                                      size_t tokens);
void expert_queue_free(struct expert_queue *queue);

/* The experts from `first` up to this one have at most so many entries. */
size_t expert_queue_wave_end(const struct expert_queue *queue, size_t first, size_t entries);
