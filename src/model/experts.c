/* A mixture of experts. One pass routes every token and runs the shared experts; then each routed
 * expert takes all of its tokens together, so that its weights are read once. */
#include <stdlib.h>
#include <string.h>

#include "quant/layer_math.h"
#include "src/model/blocks.h"

enum { ROUTED_TOKENS = 64 };

struct router_job {
    const struct routing *routing;
    const struct tensor *bias;
    struct matrix logits;
    struct pick *picks;
};

/* The tokens of each expert, in order: those of expert e lie from ends[e - 1] to ends[e]. */
struct queues {
    size_t *ends;
    uint32_t *tokens;
    float *weights;
};

/* Some of one expert's tokens. */
struct transfer {
    struct states *states;
    const uint32_t *tokens;
    const float *weights;
    struct matrix rows;
};

size_t experts_bytes_per_token(const struct architecture *sizes)
{
    size_t per_pick = sizeof(struct pick) + sizeof(uint32_t) + sizeof(float);

    return sizes->routing.experts ? sizes->routing.picks * per_pick + SPILLED_BYTES_PER_TOKEN : 0;
}

static int route_tokens(void *context, struct worker *worker, size_t item)
{
    const struct router_job *job = context;
    size_t experts = job->routing->experts, end = MIN((item + 1) * ROUTED_TOKENS, job->logits.rows);
    float *bias = job->bias ? worker->scratch : NULL;

    if (bias && reader_read_at(&worker->reader, job->bias, 0, bias, experts, &worker->err))
        return -1;
    for (size_t token = item * ROUTED_TOKENS; token < end; token++)
        route_token(job->routing, row_of(job->logits, token), bias, worker->scratch + experts,
                    job->picks + token * job->routing->picks);
    return 0;
}

int run_router(struct forward *forward, const struct model *model, const struct block *block,
               const struct batch *batch, struct matrix x, struct matrix out, struct error *err)
{
    const struct routing *routing = &model->architecture.routing;
    struct router_job job = { routing, block->experts.router_bias,
                              forward_take(forward, x.rows, routing->experts),
                              forward->picks + batch->first * routing->picks };

    if (states_store(&forward->normed, batch->first, x, err) ||
        forward_project(forward, x, &(struct projection){ &block->experts.router, job.logits }, 1,
                        err) ||
        team_run(&forward->team, divide_up(x.rows, ROUTED_TOKENS), route_tokens, &job, err))
        return -1;
    if (block->mlp.inner)
        return run_mlp(forward, &block->mlp, forward->tokens + batch->first, x, out, err);
    memset(out.values, 0, out.rows * out.cols * sizeof(float));
    return 0;
}

/* A counting sort of the picks of the first `tokens` tokens. */
static struct queues queue_tokens(const struct routing *routing, const struct pick *picks,
                                  size_t tokens)
{
    size_t count = tokens * routing->picks;
    struct queues queues = { allocate(routing->experts + 1, sizeof(size_t)),
                             allocate(count, sizeof(uint32_t)), allocate(count, sizeof(float)) };

    for (size_t i = 0; i < count; i++)
        queues.ends[picks[i].expert + 1]++;
    for (size_t expert = 0; expert < routing->experts; expert++)
        queues.ends[expert + 1] += queues.ends[expert];
    for (size_t i = 0; i < count; i++) {
        size_t at = queues.ends[picks[i].expert]++;
        queues.tokens[at] = (uint32_t)(i / routing->picks);
        queues.weights[at] = picks[i].weight;
    }
    return queues;
}

static int gather(void *context, struct worker *worker, size_t row)
{
    const struct transfer *job = context;
    return states_load(job->states, job->tokens[row], rows_of(job->rows, row, 1), &worker->err);
}

/* Adds a row to its token's state, and leaves that sum in the row. */
static int scatter(void *context, struct worker *worker, size_t row)
{
    const struct transfer *job = context;
    struct matrix sum = rows_of(job->rows, row, 1), state = matrix_of(worker->scratch, 1, sum.cols);

    if (states_load(job->states, job->tokens[row], state, &worker->err))
        return -1;
    scale_all(sum.values, sum.cols, job->weights[row]);
    add_scaled(sum.values, state.values, sum.cols, 1);
    return states_store(job->states, job->tokens[row], sum, &worker->err);
}

static int run_expert(struct forward *forward, const struct mlp *expert,
                      const struct queues *queues, size_t begin, size_t end, struct states *states,
                      struct error *err)
{
    for (size_t first = begin, count; first < end; first += count) {
        count = MIN(end - first, forward->batch_tokens);
        forward->pool_used = 0;
        struct transfer in = { &forward->normed, queues->tokens + first, NULL,
                               forward_take(forward, count, states->width) };
        struct transfer out = { states, in.tokens, queues->weights + first,
                                forward_take(forward, count, states->width) };

        if (team_run(&forward->team, count, gather, &in, err) ||
            run_mlp(forward, expert, in.tokens, in.rows, out.rows, err))
            return -1;
        forward_see_output(forward, out.rows);
        if (team_run(&forward->team, count, scatter, &out, err))
            return -1;
        forward_see_output(forward, out.rows);
    }
    return forward_finish(forward, expert->inner, err);
}

int run_experts(struct forward *forward, const struct model *model, const struct block *block,
                size_t tokens, struct states *states, struct error *err)
{
    const struct routing *routing = &model->architecture.routing;
    struct queues queues = queue_tokens(routing, forward->picks, tokens);
    int status = 0;

    for (size_t i = 0; i < routing->experts && !status; i++)
        status = run_expert(forward, &block->experts.routed[i], &queues, i ? queues.ends[i - 1] : 0,
                            queues.ends[i], states, err);
    free(queues.ends);
    free(queues.tokens);
    free(queues.weights);
    return status;
}
