#include "src/model/layer_files.h"

#include <stdlib.h>

#include "src/source/reader.h"

static void queue_block(file_queue *queue, const struct block *block)
{
    for (size_t i = 0; block->kind && i < block->kind->part_count; i++) {
        queue_tensor(queue, block->modules[i].weight);
        queue_tensor(queue, block->modules[i].bias);
    }
}

static void queue_sublayer(file_queue *queue, const struct sublayer *sublayer)
{
    queue_tensor(queue, sublayer->norm.weight);
    queue_block(queue, &sublayer->connection);
    queue_block(queue, &sublayer->block);
    queue_block(queue, &sublayer->shared_expert);
    for (size_t i = 0; i < sublayer->expert_count; i++)
        queue_block(queue, &sublayer->experts[i]);
    queue_tensor(queue, sublayer->output_norm.weight);
}

static file_queue queue_from(const struct model *model, const struct sublayer *sublayer)
{
    const struct sublayer *next = sublayer ? sublayer + 1 : model->sublayers;
    file_queue queue = { 0 };

    if (sublayer)
        queue_sublayer(&queue, sublayer);
    else
        queue_tensor(&queue, model->embedding.weight);
    size_t most = MAX(queue.count + 1, (size_t)STAGED_SHARDS);

    for (; queue.count < most && next < model->sublayers + calibrated_sublayers(model); next++)
        queue_sublayer(&queue, next);
    queue_tensor(&queue, model->final_norm.weight);
    queue_tensor(&queue, model->head.weight);
    queue.count = MIN(queue.count, most);
    return queue;
}

void expect_sublayer(const struct model *model, const struct sublayer *sublayer)
{
    if (!checkpoint_remote_shard(model->checkpoint))
        return;
    file_queue queue = queue_from(model, sublayer);

    staging_expect(&queue);
    free(queue.items);
}

uint64_t staged_layer_bytes(const struct model *model)
{
    uint64_t most = 0;

    for (size_t i = 0; i < calibrated_sublayers(model); i++) {
        file_queue queue = queue_from(model, &model->sublayers[i]);
        most = MAX(most, file_queue_bytes(&queue));
        free(queue.items);
    }
    return most;
}
