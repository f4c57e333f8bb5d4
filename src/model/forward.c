#include "src/model/forward.h"

#include <stdlib.h>
#include <string.h>

#include "quant/layer_math.h"

#include "src/model/hyper_connections.h"
#include "src/model/products.h"

/* A little over 2,048, so that a few short samples do not cost a pass of their own. A longer sample
 * is a batch by itself. */
enum { BATCH_TOKENS = 2 * TILE_TOKENS };

struct embedding {
    const struct tensor *table;
    const uint32_t *ids;
    float scale;
    struct matrix out; /* each stream starts as the embedding */
};

/* Rows of a pass, on their way from or to the states of their tokens. */
struct transfer {
    struct states *states;
    const uint32_t *tokens;
    struct matrix rows;
    float *energies;      /* to fill in, or NULL */
    const float *weights; /* of the rows to add; NULL for all ones */
    float row_scale, sum_scale;
};

struct expert_job {
    struct forward *forward;
    expert_task *task;
    void *context;
};

static size_t longest_of(const struct sample_set *samples)
{
    size_t longest = 0;

    for (size_t i = 0; i < samples->all.count; i++)
        longest = MAX(longest, samples->all.items[i].length);
    return longest;
}

int forward_check_samples(const struct model *model, const struct sample_set *samples,
                          struct error *err)
{
    return model_check_length(model, longest_of(samples), err);
}

/* Whether the routed experts' sum meets a norm or a hyper-connection on its way to the states. */
static bool sums_experts_first(const struct sublayer *sublayer)
{
    return sublayer->expert_count && (sublayer->routed_norm.weight || sublayer->connection.kind);
}

/* Beside the block's own: the states, the normed ones, their transpose, and the output. A wider
 * input is transposed in the room of matrices that are dropped by then. */
static size_t pool_values_for(const struct block_sizes *block, size_t hidden, size_t tokens)
{
    return staged_stride(tokens) * (4 * hidden + block->pool_width) +
           (size_t)POOL_ALIGNMENT * MAX_POOL_MATRICES;
}

struct forward_size forward_size_of(const struct model *model, const struct sample_set *samples)
{
    const struct architecture *sizes = &model->architecture;
    size_t longest = longest_of(samples), count = samples->ids.count;
    size_t tokens = MAX(longest, MIN(count, (size_t)BATCH_TOKENS));
    size_t widest = MAX(model_widest_input(model), sizes->kv_rank);
    struct forward_size size = {
        .batch_tokens = MIN(count, (size_t)BATCH_TOKENS),
        .scratch_values = MAX((size_t)LINEAR_SCRATCH, STAGED_TOKENS * widest),
        .rope_values = MAX(rope_table_values(&sizes->rope, longest),
                           rope_table_values(&sizes->local_rope, longest)),
    };

    size.scratch_values = MAX(size.scratch_values, hyper_scratch_values(sizes));
    if (sizes->routing.experts) {
        struct block_sizes expert = routed_expert_block.measure(sizes);
        size.expert_pool_values = pool_values_for(&expert, sizes->hidden, tokens);
    }
    size.pool_values = size.expert_pool_values;
    for (size_t i = 0; i < calibrated_sublayers(model); i++) {
        struct block_sizes block = model->sublayers[i].block.kind->measure(sizes);
        size.pool_values = MAX(size.pool_values, pool_values_for(&block, sizes->hidden, tokens));
        size.scratch_values = MAX(size.scratch_values, block.scratch_rows * longest);
    }
    size.pool_values = MAX(size.pool_values, round_up(tokens * state_width(sizes), POOL_ALIGNMENT));
    return size;
}

struct run_cost forward_cost(struct forward_size size)
{
    return (struct run_cost){
        .fixed_bytes = (size.pool_values + size.rope_values) * sizeof(float),
        .worker_bytes = team_worker_bytes(size.scratch_values),
    };
}

struct run_cost forward_token_cost(const struct model *model, size_t tokens)
{
    const struct architecture *sizes = &model->architecture;
    size_t copies = 0; /* of the states, beside them */

    if (sizes->routing.experts)
        copies = sums_experts_first(&model->sublayers[MLP_SUBLAYER]) ? 3 : 1;
    return (struct run_cost){
        .fixed_bytes =
            tokens * (sizeof(uint32_t) + sizeof(float) + sizes->routing.top_k * BYTES_PER_PICK +
                      (1 + copies) * SPILLED_BYTES_PER_TOKEN),
        .state_bytes = tokens * (state_width(sizes) + copies * sizes->hidden) * sizeof(float),
    };
}

/* An expert with several batches keeps the later ones waiting to add their outputs. */
bool suits_parallel_experts(const struct model *model, const struct sample_set *samples,
                            unsigned workers)
{
    const struct routing *routing = &model->architecture.routing;

    return workers > 1 && routing->experts >= 2 * (size_t)workers &&
           samples->ids.count * routing->top_k / routing->experts <= BATCH_TOKENS;
}

struct forward forward_make(struct forward_size size, const struct sample_set *samples,
                            unsigned workers, const struct kernels *kernels)
{
    struct forward forward = {
        .pass = { .team = team_make(workers, size.scratch_values, kernels),
                  .pool = allocate_floats(size.pool_values),
                  .pool_size = size.pool_values,
                  .rope_table = allocate_floats(size.rope_values),
                  .experts_ahead = 1,
                  .ids = samples->ids.items },
        .samples = samples,
        .longest_sample = longest_of(samples),
        .tokens = allocate(samples->ids.count, sizeof(uint32_t)),
        .energies = allocate_floats(samples->ids.count),
        .has_parallel_experts = size.has_parallel_experts,
    };
    struct batch *batch = NULL;

    for (size_t i = 0; i < samples->ids.count; i++)
        forward.tokens[i] = (uint32_t)i;
    for (size_t i = 0; i < samples->all.count; i++) {
        const struct sample *sample = &samples->all.items[i];
        if (!batch || batch->tokens + sample->length > size.batch_tokens)
            batch = array_push(&forward.batches,
                               (struct batch){ .samples = sample, .first = sample->first });
        batch->sample_count++;
        batch->tokens += sample->length;
        forward.batch_tokens = MAX(forward.batch_tokens, batch->tokens);
    }
    return forward;
}

void forward_free(struct forward *forward)
{
    team_free(&forward->pass.team);
    free(forward->batches.items);
    free(forward->tokens);
    free(forward->energies);
    free(forward->pass.pool);
    free(forward->pass.rope_table);
}

static int embed_token(void *context, struct worker *worker, size_t token)
{
    const struct embedding *job = context;
    float *row = row_of(job->out, token);
    size_t width = job->table->cols;

    if (reader_read_at(&worker->reader, job->table, job->ids[token] * width, row, width,
                       &worker->err))
        return -1;
    scale_all(row, width, job->scale);
    for (size_t at = width; at < job->out.cols; at += width)
        memcpy(row + at, row, width * sizeof *row);
    return 0;
}

int forward_embed(struct forward *forward, const struct model *model, struct states *states,
                  struct error *err)
{
    for (size_t i = 0; i < forward->batches.count; i++) {
        const struct batch *batch = &forward->batches.items[i];
        pass_restart(&forward->pass);
        struct embedding job = { model->embedding.weight,
                                 forward->samples->ids.items + batch->first,
                                 (float)model->architecture.embedding_scale,
                                 pass_take(&forward->pass, batch->tokens, states->width) };
        if (team_run(&forward->pass.team, batch->tokens, embed_token, &job, err) ||
            states_store(states, batch->first, job.out, err))
            return -1;
    }
    return 0;
}

int forward_begin(struct forward *forward, const struct model *model,
                  const struct sublayer *sublayer, struct states *states, size_t tokens,
                  struct error *err)
{
    const struct architecture *architecture = &model->architecture;
    struct pass *pass = &forward->pass;

    if (sublayer->rope)
        checkpoint_spare_cache(model->checkpoint);
    if (sublayer->rope && sublayer->rope != pass->rope) {
        pass->rope = sublayer->rope;
        rope_fill_table(pass->rope, pass->rope_table, forward->longest_sample);
    }
    pass->architecture = architecture;
    pass->sublayer = sublayer;
    pass->peak = 0;
    forward->states = states;
    if (!sublayer->expert_count)
        return 0;
    pass->picks = allocate(tokens * architecture->routing.top_k, sizeof *pass->picks);
    if (states_open(&forward->normed, tokens, architecture->hidden, forward->spill_folder, err))
        return -1;
    if (!sums_experts_first(sublayer))
        return 0;
    if (states_open(&forward->routed, tokens, architecture->hidden, forward->spill_folder, err))
        return -1;
    return states_open(&forward->held, tokens, architecture->hidden, forward->spill_folder, err);
}

void forward_end(struct forward *forward)
{
    if (!forward->pass.picks)
        return;
    states_close(&forward->normed);
    states_close(&forward->routed);
    states_close(&forward->held);
    free(forward->pass.picks);
    forward->pass.picks = NULL;
}

static int load_token(void *context, struct worker *worker, size_t row)
{
    const struct transfer *job = context;
    struct matrix state = rows_of(job->rows, row, 1);

    if (states_load(job->states, job->tokens[row], state, &worker->err))
        return -1;
    if (job->energies)
        job->energies[row] = sum_of_squares(state.values, state.cols) / (float)state.cols;
    return 0;
}

/* Fills pass->hidden, and the energies of the batch's tokens. */
static int load_batch(struct forward *forward, struct pass *pass, struct error *err)
{
    const struct block *connection = &pass->sublayer->connection;
    size_t first = pass->batch->first;
    struct transfer load = { forward->states, pass->tokens, pass->hidden,
                             .energies = forward->energies + first };

    if (connection->kind)
        return hyper_read(pass, connection, load.states, first, load.rows, load.energies, err);
    return team_run(&pass->team, load.rows.rows, load_token, &load, err);
}

int forward_run_batch(struct forward *forward, const struct batch *batch, struct error *err)
{
    struct pass *pass = &forward->pass;
    const struct sublayer *sublayer = pass->sublayer;
    size_t width = pass->architecture->hidden;

    pass_restart(pass);
    pass->batch = batch;
    pass->routing_weights = NULL;
    pass->tokens = forward->tokens + batch->first;
    pass->out = pass_take(pass, batch->tokens, width);
    pass->hidden = pass_take(pass, batch->tokens, width);
    struct matrix x = pass_take(pass, batch->tokens, width);

    if (load_batch(forward, pass, err) ||
        apply_norm(pass, &sublayer->norm, pass->architecture->epsilon, pass->hidden, x, err) ||
        (sublayer->expert_count && states_store(&forward->normed, batch->first, x, err)))
        return -1;
    return sublayer->block.kind->run(pass, &sublayer->block, x, pass->out, err);
}

size_t forward_expert_batches(const struct forward *forward, size_t expert)
{
    const size_t *starts = forward->queue.starts;

    return divide_up(starts[expert + 1] - starts[expert], forward->batch_tokens);
}

int forward_run_expert(struct forward *forward, struct pass *pass, size_t expert, size_t batch,
                       struct error *err)
{
    const struct expert_queue *queue = &forward->queue;
    const struct block *block = &pass->sublayer->experts[expert];
    size_t first = queue->starts[expert] + batch * forward->batch_tokens;
    size_t count = MIN(queue->starts[expert + 1] - first, forward->batch_tokens);

    pass_restart(pass);
    pass->batch = NULL;
    pass->tokens = queue->tokens + first;
    pass->routing_weights = queue->weights + first;
    pass->out = pass_take(pass, count, forward->normed.width);
    struct transfer load = { &forward->normed, pass->tokens,
                             .rows = pass_take(pass, count, forward->normed.width) };

    if (team_run(&pass->team, count, load_token, &load, err))
        return -1;
    return block->kind->run(pass, block, load.rows, pass->out, err);
}

/* Leaves the sum in the row too, so that its peak can be measured. */
static int add_to_token(void *context, struct worker *worker, size_t row)
{
    const struct transfer *job = context;
    struct matrix sum = rows_of(job->rows, row, 1), state = matrix_of(worker->scratch, 1, sum.cols);

    if (states_load(job->states, job->tokens[row], state, &worker->err))
        return -1;
    scale_all(sum.values, sum.cols,
              job->weights ? job->row_scale * job->weights[row] : job->row_scale);
    add_scaled(sum.values, state.values, sum.cols, 1);
    scale_all(sum.values, sum.cols, job->sum_scale);
    return states_store(job->states, job->tokens[row], sum, &worker->err);
}

/* states = scalar * (states + output_scale * output_norm(out)) */
static int add_block_output(struct forward *forward, struct pass *pass, struct error *err)
{
    const struct sublayer *sublayer = pass->sublayer;
    const struct tensor *scalar = sublayer->scalar.weight;
    struct transfer add = { forward->states, pass->tokens, pass->out,
                            .row_scale = (float)pass->architecture->output_scale, .sum_scale = 1 };

    if (scalar && reader_read_at(&pass->team.workers[0].reader, scalar, 0, &add.sum_scale, 1, err))
        return -1;
    if (sublayer->output_norm.weight &&
        apply_norm(pass, &sublayer->output_norm, pass->architecture->epsilon, pass->out, pass->out,
                   err))
        return -1;
    if (sublayer->connection.kind)
        return hyper_write(pass, &sublayer->connection, add.states, pass->tokens[0], add.rows, err);
    return team_run(&pass->team, add.rows.rows, add_to_token, &add, err);
}

static int add_expert_output(struct forward *forward, struct pass *pass, struct error *err)
{
    struct expert_queue *queue = &forward->queue;
    size_t entry = pass->tokens - queue->tokens;
    struct transfer add = { forward->states,
                            pass->tokens,
                            pass->out,
                            .weights = pass->routing_weights,
                            .row_scale = (float)pass->architecture->output_scale,
                            .sum_scale = 1 };

    if (sums_experts_first(pass->sublayer))
        add.states = &forward->routed;
    if (!expert_queue_await(queue, entry))
        return -1; /* an earlier expert has the error */
    if (team_run(&pass->team, add.rows.rows, add_to_token, &add, err))
        return -1;
    expert_queue_advance(queue, add.rows.rows);
    return 0;
}

/* Keeps the block's output until the experts' sum, which starts at zero, is whole. */
static int hold_output(struct forward *forward, struct pass *pass, struct error *err)
{
    struct matrix out = pass->out;

    if (states_store(&forward->held, pass->batch->first, out, err))
        return -1;
    memset(out.values, 0, out.rows * out.cols * sizeof(float));
    return states_store(&forward->routed, pass->batch->first, out, err);
}

/* The block's output is then held + routed_norm(routed), if there is such a norm. */
static int add_held_output(struct forward *forward, struct error *err)
{
    struct pass *pass = &forward->pass;
    const struct module *norm = &pass->sublayer->routed_norm;
    size_t tokens = forward->held.tokens, width = forward->held.width;

    for (size_t first = 0; first < tokens; first += forward->batch_tokens) {
        size_t count = MIN(tokens - first, forward->batch_tokens);
        pass_restart(pass);
        pass->tokens = forward->tokens + first;
        pass->out = pass_take(pass, count, width);
        struct matrix routed = pass_take(pass, count, width);
        if (states_load(&forward->held, first, pass->out, err) ||
            states_load(&forward->routed, first, routed, err) ||
            (norm->weight &&
             apply_norm(pass, norm, pass->architecture->epsilon, routed, routed, err)))
            return -1;
        add_scaled(pass->out.values, routed.values, count * width, 1);
        if (add_block_output(forward, pass, err))
            return -1;
        pass_note_peak(pass, pass->out);
    }
    return 0;
}

int forward_add_output(struct forward *forward, struct pass *pass, struct error *err)
{
    int status;

    pass_note_peak(pass, pass->out);
    if (!pass->batch)
        status = add_expert_output(forward, pass, err);
    else if (sums_experts_first(pass->sublayer))
        status = hold_output(forward, pass, err);
    else
        status = add_block_output(forward, pass, err);
    pass_note_peak(pass, pass->out);
    return status;
}

static void take_experts(const struct expert_job *job, struct pass *pass)
{
    struct expert_queue *queue = &job->forward->queue;
    struct error why = { 0 };
    size_t expert;

    while (expert_queue_take(queue, &expert))
        if (job->task(job->context, pass, expert, &why))
            expert_queue_fail(queue, expert, &why);
}

/* Each worker is a team of one, with a share of the pool. */
static void take_experts_in_parallel(const struct expert_job *job, struct pass *whole)
{
    unsigned workers = whole->team.size;
    size_t share = whole->pool_size / workers / POOL_ALIGNMENT * POOL_ALIGNMENT;
    float peak = whole->peak;

#pragma omp parallel for reduction(max : peak) num_threads(workers)
    for (unsigned i = 0; i < workers; i++) {
        struct pass pass = *whole;
        pass.team = (struct team){ 1, &whole->team.workers[i] };
        pass.pool += i * share;
        pass.pool_size = share;
        pass.experts_ahead = workers;
        take_experts(job, &pass);
        peak = MAX(peak, pass.peak);
    }
    whole->peak = peak;
}

int forward_each_expert(struct forward *forward, expert_task *task, void *context,
                        struct error *err)
{
    struct pass *pass = &forward->pass;
    struct expert_job job = { forward, task, context };

    if (!pass->sublayer->expert_count)
        return 0;
    expert_queue_open(&forward->queue, &pass->architecture->routing, pass->picks,
                      forward->normed.tokens, err);
    if (forward->has_parallel_experts)
        take_experts_in_parallel(&job, pass);
    else
        take_experts(&job, pass);
    if (expert_queue_close(&forward->queue))
        return -1;
    return sums_experts_first(pass->sublayer) ? add_held_output(forward, err) : 0;
}

static int run_and_add_expert(void *context, struct pass *pass, size_t expert, struct error *err)
{
    struct forward *forward = context;

    for (size_t batch = 0; batch < forward_expert_batches(forward, expert); batch++)
        if (forward_run_expert(forward, pass, expert, batch, err) ||
            forward_add_output(forward, pass, err))
            return -1;
    return 0;
}

int forward_sublayer(struct forward *forward, const struct model *model,
                     const struct sublayer *sublayer, const struct batch *batches, size_t count,
                     struct states *states, struct error *err)
{
    size_t tokens = batches[count - 1].first + batches[count - 1].tokens;
    bool failed = forward_begin(forward, model, sublayer, states, tokens, err);

    for (size_t i = 0; i < count && !failed; i++)
        failed = forward_run_batch(forward, &batches[i], err) ||
                 forward_add_output(forward, &forward->pass, err);
    failed = failed || forward_each_expert(forward, run_and_add_expert, forward, err);
    forward_end(forward);
    return failed ? -1 : 0;
}

int forward_final_states(struct forward *forward, const struct model *model,
                         const struct states *states, size_t first, struct matrix out,
                         struct error *err)
{
    struct pass *pass = &forward->pass;
    const struct block *connection = &model->head_connection;

    pass->architecture = &model->architecture;
    if (connection->kind ? hyper_read(pass, connection, states, first, out, NULL, err)
                         : states_load(states, first, out, err))
        return -1;
    return apply_norm(pass, &model->final_norm, model->architecture.epsilon, out, out, err);
}

int forward_logits(struct forward *forward, const struct model *model, const struct states *states,
                   size_t first, struct matrix logits, struct error *err)
{
    struct pass *pass = &forward->pass;

    pass_restart(pass);
    struct matrix x = pass_take(pass, logits.rows, model->architecture.hidden);
    if (forward_final_states(forward, model, states, first, x, err) ||
        project_one(pass, &model->head, x, logits, err))
        return -1;
#pragma omp parallel for num_threads(pass->team.size)
    for (size_t row = 0; row < logits.rows; row++) {
        if (model->architecture.logit_scale != 1)
            scale_all(row_of(logits, row), logits.cols, (float)model->architecture.logit_scale);
        if (model->architecture.logit_cap != 0)
            soft_cap(row_of(logits, row), logits.cols, (float)model->architecture.logit_cap);
    }
    return 0;
}
