#include <string.h>

#include "quant/layer_math.h"
#include "src/model/blocks.h"

/* q, k, v and mixed have a row for each token, and in it their heads side by side. */
struct heads {
    const struct architecture *architecture;
    const struct batch *batch;
    uint64_t window;
    struct matrix q, k, v, mixed;
};

size_t attention_pool_width(const struct architecture *sizes)
{
    size_t heads = (sizes->heads + sizes->kv_heads) * (sizes->head_width + sizes->value_width);
    size_t latents = 2 * sizes->q_rank + sizes->kv_rank + sizes->rope.width +
                     sizes->heads * (sizes->head_width + sizes->value_width);

    return heads + (sizes->kv_rank ? latents : 0);
}

/* Turns each run of `stride` channels, from its channel `offset` on. */
static void rotate(const struct forward *forward, const struct rope *rope,
                   const struct batch *batch, struct matrix x, size_t stride, size_t offset)
{
#pragma omp parallel num_threads(forward->team.size)
    for (size_t i = 0; i < batch->sample_count; i++) {
        struct sample sample = batch->samples[i];
        const float *turns = rope_turns(rope, forward->turns, sample.length);
#pragma omp for nowait
        for (size_t position = 0; position < sample.length; position++)
            for (size_t at = offset; at < x.cols; at += stride)
                rope_apply(rope, row_of(x, sample.first - batch->first + position) + at,
                           turns + position * rope->width);
    }
}

static struct matrix head_of(struct matrix x, size_t first_token, size_t tokens, size_t head,
                             size_t width)
{
    return cols_of(rows_of(x, first_token, tokens), head * width, width);
}

/* `scores` is for queries from position `first_query` on, and keys from `first_key` on. */
static void weigh_keys(struct matrix scores, size_t first_query, size_t first_key, uint64_t window,
                       float scale)
{
    for (size_t i = 0; i < scores.rows; i++) {
        float *row = row_of(scores, i);
        size_t end = first_query + i + 1 - first_key;
        size_t begin = window && end > window ? end - window : 0;
        memset(row, 0, begin * sizeof *row);
        softmax(row + begin, end - begin, scale);
        memset(row + end, 0, (scores.cols - end) * sizeof *row);
    }
}

static int attend(void *context, struct worker *worker, size_t item)
{
    const struct heads *heads = context;
    const struct architecture *sizes = heads->architecture;
    struct sample sample = heads->batch->samples[item / sizes->heads];
    size_t head = item % sizes->heads, kv_head = head / (sizes->heads / sizes->kv_heads);
    size_t start = sample.first - heads->batch->first;

    for (size_t query = 0; query < sample.length; query += QUERY_TILE) {
        size_t queries = MIN(sample.length - query, (size_t)QUERY_TILE);
        size_t key = heads->window && query >= heads->window ? query + 1 - heads->window : 0;
        struct matrix scores = matrix_of(worker->scratch, queries, query + queries - key);

        multiply_transposed(
            scores, head_of(heads->q, start + query, queries, head, sizes->head_width),
            head_of(heads->k, start + key, scores.cols, kv_head, sizes->head_width), false);
        weigh_keys(scores, query, key, heads->window, (float)sizes->attention_scale);
        multiply(head_of(heads->mixed, start + query, queries, head, sizes->value_width), scores,
                 head_of(heads->v, start + key, scores.cols, kv_head, sizes->value_width), false);
    }
    return 0;
}

static int project_heads(struct forward *forward, const struct attention *attention,
                         const struct heads *heads, struct matrix x, struct error *err)
{
    const struct architecture *sizes = heads->architecture;
    const struct team *team = &forward->team;
    struct projection projections[] = { { &attention->q, heads->q },
                                        { &attention->k, heads->k },
                                        { &attention->v, heads->v } };

    if (forward_project(forward, x, projections, COUNT_OF(projections), err))
        return -1;
    for (size_t i = 0; i < COUNT_OF(projections); i++)
        forward_see_output(forward, projections[i].out);
    if (sizes->has_head_norms &&
        (apply_norm(team, &attention->q_norm, sizes->epsilon, heads->q, heads->q, err) ||
         apply_norm(team, &attention->k_norm, sizes->epsilon, heads->k, heads->k, err)))
        return -1;
    rotate(forward, &sizes->rope, heads->batch, heads->q, sizes->head_width, 0);
    rotate(forward, &sizes->rope, heads->batch, heads->k, sizes->head_width, 0);
    return 0;
}

/* `expanded` has, for each head, the plain channels of its key and then its value. All heads share
 * the rotary channels of their keys. */
static void split_expanded(const struct forward *forward, const struct heads *heads,
                           struct matrix expanded, struct matrix rotary)
{
    const struct architecture *sizes = heads->architecture;
    size_t plain = sizes->head_width - rotary.cols, value = sizes->value_width;

#pragma omp parallel for num_threads(forward->team.size)
    for (size_t token = 0; token < expanded.rows; token++)
        for (size_t head = 0; head < sizes->heads; head++) {
            const float *from = row_of(expanded, token) + head * (plain + value);
            float *key = row_of(heads->k, token) + head * sizes->head_width;
            memcpy(key, from, plain * sizeof *from);
            memcpy(key + plain, row_of(rotary, token), rotary.cols * sizeof *from);
            memcpy(row_of(heads->v, token) + head * value, from + plain, value * sizeof *from);
        }
}

static int project_latents(struct forward *forward, const struct attention *attention,
                           const struct heads *heads, struct matrix x, struct error *err)
{
    const double epsilon = 1e-6; /* fixed for these two norms, whatever the config says */
    const struct architecture *sizes = heads->architecture;
    const struct team *team = &forward->team;
    struct matrix q = sizes->q_rank ? forward_take(forward, x.rows, sizes->q_rank) : heads->q;
    struct matrix kv = forward_take(forward, x.rows, sizes->kv_rank + sizes->rope.width);
    struct matrix latent = cols_of(kv, 0, sizes->kv_rank),
                  rotary = cols_of(kv, sizes->kv_rank, sizes->rope.width);
    struct matrix expanded = forward_take(forward, x.rows, attention->kv_b.linear->rows);
    struct projection first[] = { { sizes->q_rank ? &attention->q_a : &attention->q, q },
                                  { &attention->kv_a, kv } };

    if (forward_project(forward, x, first, COUNT_OF(first), err) ||
        apply_norm(team, &attention->k_norm, epsilon, latent, latent, err) ||
        forward_project(forward, latent, &(struct projection){ &attention->kv_b, expanded }, 1,
                        err))
        return -1;
    if (sizes->q_rank) {
        struct matrix normed = forward_take(forward, x.rows, q.cols);
        if (forward_norm(forward, attention->q_latent, epsilon, q, normed,
                         forward->tokens + heads->batch->first, err) ||
            forward_project(forward, normed, &(struct projection){ &attention->q, heads->q }, 1,
                            err))
            return -1;
    }
    forward_see_output(forward, heads->q);
    forward_see_output(forward, expanded);
    rotate(forward, &sizes->rope, heads->batch, heads->q, sizes->head_width,
           sizes->head_width - rotary.cols);
    rotate(forward, &sizes->rope, heads->batch, rotary, rotary.cols, 0);
    split_expanded(forward, heads, expanded, rotary);
    return 0;
}

int run_attention(struct forward *forward, const struct model *model, const struct block *block,
                  const struct batch *batch, struct matrix x, struct matrix out, struct error *err)
{
    const struct architecture *sizes = &model->architecture;
    const struct attention *attention = &block->attention;
    struct heads heads = { .architecture = sizes, .batch = batch, .window = attention->window };

    heads.mixed = forward_take(forward, x.rows, sizes->heads * sizes->value_width);
    heads.q = forward_take(forward, x.rows, sizes->heads * sizes->head_width);
    heads.k = forward_take(forward, x.rows, sizes->kv_heads * sizes->head_width);
    heads.v = forward_take(forward, x.rows, sizes->kv_heads * sizes->value_width);

    if ((sizes->kv_rank ? project_latents : project_heads)(forward, attention, &heads, x, err) ||
        team_run(&forward->team, batch->sample_count * sizes->heads, attend, &heads, err))
        return -1;
    forward_drop(forward, heads.q);
    return forward_project_out(
        forward,
        &(struct sighting){ attention->mixed, heads.mixed, forward->tokens + batch->first, out },
        err);
}
