#include "src/model/blocks/heads.h"

#include <math.h>
#include <stdlib.h>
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

struct turning {
    const struct pass *pass;
    struct matrix x;
    size_t stride, offset;
    void (*turn)(const struct rope *rope, float *head, const float *angles);
};

static int compare_with_sample(const void *token, const void *item)
{
    const struct sample *sample = item;
    size_t at = *(const size_t *)token;

    return (at >= sample->first + sample->length) - (at < sample->first);
}

static void turn_token(void *context, size_t row)
{
    const struct turning *job = context;
    const struct batch *batch = job->pass->batch;
    const struct rope *rope = job->pass->rope;
    size_t token = batch->first + row;
    const struct sample *sample =
        bsearch(&token, batch->samples, batch->sample_count, sizeof *sample, compare_with_sample);
    const float *angles = rope_angles(rope, job->pass->rope_table, sample->length) +
                          (token - sample->first) * rope->width;

    for (size_t at = job->offset; at < job->x.cols; at += job->stride)
        job->turn(rope, row_of(job->x, row) + at, angles);
}

void apply_rope(const struct pass *pass, struct matrix x, size_t stride, size_t offset)
{
    parallel_for_rows(pass->team.size, x.rows, turn_token,
                      &(struct turning){ pass, x, stride, offset, rope_apply });
}

void undo_rope(const struct pass *pass, struct matrix x, size_t stride, size_t offset)
{
    parallel_for_rows(pass->team.size, x.rows, turn_token,
                      &(struct turning){ pass, x, stride, offset, rope_undo });
}

static void norm_token(void *context, size_t token)
{
    const struct row_job *job = context;

    for (size_t at = 0; at < job->in.cols; at += job->width)
        rms_norm(row_of(job->out, token) + at, row_of(job->in, token) + at, NULL, job->width,
                 (float)job->pass->architecture->epsilon);
}

void norm_heads(const struct pass *pass, struct matrix out, struct matrix x, size_t width)
{
    pass_for_rows(pass, norm_token, (struct row_job){ out, x, .width = width });
}

static struct matrix head_of(struct matrix x, size_t first_token, size_t tokens, size_t head,
                             size_t width)
{
    return cols_of(rows_of(x, first_token, tokens), head * width, width);
}

/* Of some queries, from position `first_query` on. */
struct scores {
    size_t first_query, first_key;
    struct matrix of_keys; /* from `first_key` on */
    struct matrix of_entries;
};

/* One softmax over keys, entries and the sink. It is taken for each part, and a part then gets its
 * share by the logarithm of its denominator. */
static void weigh_keys(const struct attention_job *job, const struct scores *scores, size_t query,
                       const float *sink)
{
    float scale = (float)job->pass->architecture->attention_scale;
    uint64_t window = job->pass->sublayer->window;
    float *keys = row_of(scores->of_keys, query), *entries = row_of(scores->of_entries, query);
    size_t seen = scores->first_query + query + 1, end = seen - scores->first_key;
    size_t begin = window && end > window ? end - window : 0;
    size_t whole = job->heads->pool ? seen / job->heads->pool : 0;
    float of_keys = softmax(keys + begin, end - begin, scale);
    float of_entries = whole ? softmax(entries, whole, scale) : -INFINITY;
    float of_sink = sink ? *sink : -INFINITY;

    if (sink || whole)
        scale_all(keys + begin, end - begin,
                  1 / (1 + expf(of_sink - of_keys) + expf(of_entries - of_keys)));
    if (whole)
        scale_all(entries, whole,
                  1 / (1 + expf(of_sink - of_entries) + expf(of_keys - of_entries)));
    memset(keys, 0, begin * sizeof *keys);
    memset(keys + end, 0, (scores->of_keys.cols - end) * sizeof *keys);
    memset(entries + whole, 0, (scores->of_entries.cols - whole) * sizeof *entries);
}

static int attend(void *context, struct worker *worker, size_t item)
{
    const struct attention_job *job = context;
    const struct heads *heads = job->heads;
    struct head_shape shape = heads->shape;
    float sink;
    uint64_t window = job->pass->sublayer->window;
    struct sample sample = job->pass->batch->samples[item / shape.heads];
    size_t head = item % shape.heads, kv_head = head / (shape.heads / shape.kv_heads);
    size_t start = sample.first - job->pass->batch->first;

    if (heads->sinks && reader_read_at(&worker->reader, heads->sinks, head, &sink, 1, &worker->err))
        return -1;
    for (size_t query = 0; query < sample.length; query += QUERY_TILE) {
        size_t queries = MIN(sample.length - query, (size_t)QUERY_TILE);
        size_t key = window && query >= window ? query + 1 - window : 0;
        size_t keys = query + queries - key;
        struct matrix q = head_of(heads->q, start + query, queries, head, shape.width);
        struct matrix mixed =
            head_of(heads->mixed, start + query, queries, head, shape.value_width);
        struct matrix entries =
            heads->pool ? pooled_entries(heads, start, query + queries) : (struct matrix){ 0 };
        struct scores scores = { query, key, matrix_of(worker->scratch, queries, keys),
                                 matrix_of(worker->scratch + queries * keys, queries,
                                           entries.rows) };

        multiply_transposed(scores.of_keys, q,
                            head_of(heads->k, start + key, keys, kv_head, shape.width), false);
        if (entries.rows)
            multiply_transposed(scores.of_entries, q, entries, false);
        for (size_t i = 0; i < queries; i++)
            weigh_keys(job, &scores, i, heads->sinks ? &sink : NULL);
        gemm_multiply(job->pass->gemm, mixed, GEMM_SET, as_is(scores.of_keys),
                      as_is(head_of(heads->v, start + key, keys, kv_head, shape.value_width)));
        if (entries.rows)
            multiply(mixed, scores.of_entries, entries, true);
    }
    return 0;
}

int heads_attend(struct pass *pass, const struct heads *heads, struct error *err)
{
    struct attention_job job = { pass, heads };
    size_t items = pass->batch->sample_count * heads->shape.heads;
    int status = team_run(&pass->team, items, attend, &job, err);

    pass_drop(pass, heads->q.values == heads->mixed.values ? heads->k : heads->q);
    return status;
}
