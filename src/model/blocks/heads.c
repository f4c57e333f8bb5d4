#include "src/model/blocks/heads.h"

#include <math.h>
#include <string.h>

#include "quant/layer_math.h"

struct attention_job {
    const struct pass *pass;
    const struct heads *heads;
};

struct head_shape usual_heads(const struct architecture *sizes)
{
    return (struct head_shape){ sizes->heads, sizes->kv_heads, sizes->head_width,
                                sizes->value_width };
}

uint64_t heads_pool_width(struct head_shape shape)
{
    return (shape.heads + shape.kv_heads) * (shape.width + shape.value_width);
}

struct heads heads_take(struct pass *pass, struct head_shape shape, size_t tokens)
{
    struct heads heads = { .shape = shape };

    heads.mixed = pass_take(pass, tokens, shape.heads * shape.value_width);
    heads.q = pass_take(pass, tokens, shape.heads * shape.width);
    heads.k = pass_take(pass, tokens, shape.kv_heads * shape.width);
    heads.v = pass_take(pass, tokens, shape.kv_heads * shape.value_width);
    return heads;
}

void apply_rope(const struct pass *pass, struct matrix x, size_t stride, size_t offset)
{
    const struct rope *rope = pass->rope;
    const struct batch *batch = pass->batch;

#pragma omp parallel num_threads(pass->team.size)
    for (size_t i = 0; i < batch->sample_count; i++) {
        struct sample sample = batch->samples[i];
        const float *angles = rope_angles(rope, pass->rope_table, sample.length);
#pragma omp for nowait
        for (size_t position = 0; position < sample.length; position++)
            for (size_t at = offset; at < x.cols; at += stride)
                rope_apply(rope, row_of(x, sample.first - batch->first + position) + at,
                           angles + position * rope->width);
    }
}

static struct matrix head_of(struct matrix x, size_t first_token, size_t tokens, size_t head,
                             size_t width)
{
    return cols_of(rows_of(x, first_token, tokens), head * width, width);
}

/* `scores` is for queries from position `first_query` on, and keys from `first_key` on. */
static void weigh_keys(struct matrix scores, size_t first_query, size_t first_key, uint64_t window,
                       float scale, const float *sink)
{
    for (size_t i = 0; i < scores.rows; i++) {
        float *row = row_of(scores, i);
        size_t end = first_query + i + 1 - first_key;
        size_t begin = window && end > window ? end - window : 0;
        memset(row, 0, begin * sizeof *row);
        float log_total = softmax(row + begin, end - begin, scale);
        if (sink)
            scale_all(row + begin, end - begin, 1 / (1 + expf(*sink - log_total)));
        memset(row + end, 0, (scores.cols - end) * sizeof *row);
    }
}

static int attend(void *context, struct worker *worker, size_t item)
{
    const struct attention_job *job = context;
    const struct heads *heads = job->heads;
    struct head_shape shape = heads->shape;
    float scale = (float)job->pass->architecture->attention_scale, sink;
    uint64_t window = job->pass->sublayer->window;
    struct sample sample = job->pass->batch->samples[item / shape.heads];
    size_t head = item % shape.heads, kv_head = head / (shape.heads / shape.kv_heads);
    size_t start = sample.first - job->pass->batch->first;

    if (heads->sinks && reader_read_at(&worker->reader, heads->sinks, head, &sink, 1, &worker->err))
        return -1;
    for (size_t query = 0; query < sample.length; query += QUERY_TILE) {
        size_t queries = MIN(sample.length - query, (size_t)QUERY_TILE);
        size_t key = window && query >= window ? query + 1 - window : 0;
        struct matrix scores = matrix_of(worker->scratch, queries, query + queries - key);

        multiply_transposed(scores, head_of(heads->q, start + query, queries, head, shape.width),
                            head_of(heads->k, start + key, scores.cols, kv_head, shape.width),
                            false);
        weigh_keys(scores, query, key, window, scale, heads->sinks ? &sink : NULL);
        multiply(head_of(heads->mixed, start + query, queries, head, shape.value_width), scores,
                 head_of(heads->v, start + key, scores.cols, kv_head, shape.value_width), false);
    }
    return 0;
}

int heads_attend(struct pass *pass, const struct heads *heads, struct error *err)
{
    struct attention_job job = { pass, heads };
    size_t items = pass->batch->sample_count * heads->shape.heads;
    int status = team_run(&pass->team, items, attend, &job, err);

    pass_drop(pass, heads->q);
    return status;
}
