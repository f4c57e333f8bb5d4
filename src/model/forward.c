#include "src/model/forward.h"

#include <stdlib.h>
#include <string.h>

#include "quant/layer_math.h"

#include "src/model/expert_waves.h"
#include "src/model/hyper_connections.h"
#include "src/model/layer_files.h"
#include "src/model/products.h"

/* A little over 2,048, so that a few short samples do not cost a pass of their own. A longer sample
 * is a batch by itself. */
enum { BATCH_TOKENS = 2304 };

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
    struct pass *pass; /* which is told the peak of the sums */
    size_t share;      /* the tokens that one item adds to, where a token has several rows */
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

/* Beside the block's own: the states, the normed ones, their packed copy, and the output. A wider
 * input is packed in the room of matrices that are dropped by then. */
static size_t pool_values_for(const struct block_sizes *block, size_t hidden, size_t tokens)
{
    return packed_rows(tokens) * (4 * hidden + block->pool_width + LINE_WORDS) +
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
        .scratch_values = MAX((size_t)LINEAR_SCRATCH, SCRATCH_ROWS * widest),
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
    size.shared_values = size.pool_values;
    return size;
}

struct run_cost forward_cost(struct forward_size size)
{
    return (struct run_cost){
        .fixed_bytes = (size.pool_values + size.rope_values + size.wave_values) * sizeof(float),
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

struct forward forward_make(struct forward_size size, const struct sample_set *samples,
                            unsigned workers, const struct kernels *kernels)
{
    struct forward forward = {
        .pass = { .team = team_make(workers, size.scratch_values, kernels),
                  .gemm = gemm_for(PRECISION_F32),
                  .pool = allocate_floats(size.pool_values),
                  .pool_size = size.pool_values,
                  .rope_table = allocate_floats(size.rope_values),
                  .experts_ahead = 1 },
        .lanes = size.lanes,
        .wave_outputs = allocate_floats(size.wave_values),
        .wave_values = size.wave_values,
    };

    for (unsigned i = 0; i < workers; i++)
        forward.pass.team.workers[i].reader.prefers_copies = true;
    team_touch(&forward.pass.team, forward.pass.pool, size.shared_values);
    team_touch(&forward.pass.team, forward.wave_outputs, size.wave_values);
    forward_set_samples(&forward, samples, size.batch_tokens);
    return forward;
}

static void drop_samples(struct forward *forward)
{
    free(forward->tokens);
    free(forward->energies);
    forward->batches.count = 0;
    forward->batch_tokens = 0;
    forward->pass.rope = NULL;
    states_close(&forward->normed);
    states_close(&forward->routed);
    states_close(&forward->held);
}

void forward_set_samples(struct forward *forward, const struct sample_set *samples,
                         size_t batch_tokens)
{
    struct batch *batch = NULL;

    drop_samples(forward);
    forward->samples = samples;
    forward->pass.ids = samples->ids.items;
    forward->longest_sample = longest_of(samples);
    forward->tokens = allocate(samples->ids.count, sizeof(uint32_t));
    forward->energies = allocate_floats(samples->ids.count);
    for (size_t i = 0; i < samples->ids.count; i++)
        forward->tokens[i] = (uint32_t)i;
    for (size_t i = 0; i < samples->all.count; i++) {
        const struct sample *sample = &samples->all.items[i];
        if (!batch || batch->tokens + sample->length > batch_tokens)
            batch = array_push(&forward->batches,
                               (struct batch){ .samples = sample, .first = sample->first });
        batch->sample_count++;
        batch->tokens += sample->length;
        forward->batch_tokens = MAX(forward->batch_tokens, batch->tokens);
    }
}

void forward_free(struct forward *forward)
{
    drop_samples(forward);
    team_free(&forward->pass.team);
    free(forward->batches.items);
    free(forward->pass.pool);
    free(forward->pass.rope_table);
    free(forward->wave_outputs);
}

static int store_token(void *context, struct worker *worker, size_t row)
{
    const struct transfer *job = context;

    return states_store(job->states, job->tokens[row], rows_of(job->rows, row, 1), &worker->err);
}

/* To the states from token `first` on. */
static int store_rows(struct forward *forward, struct states *states, size_t first,
                      struct matrix rows, struct error *err)
{
    struct transfer store = { states, forward->tokens + first, .rows = rows };

    return team_run_rows(&forward->pass.team, rows.rows, store_token, &store, err);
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
    expect_sublayer(model, NULL);
    for (size_t i = 0; i < forward->batches.count; i++) {
        const struct batch *batch = &forward->batches.items[i];
        pass_restart(&forward->pass);
        struct embedding job = { model->embedding.weight,
                                 forward->samples->ids.items + batch->first,
                                 (float)model->architecture.embedding_scale,
                                 pass_take(&forward->pass, batch->tokens, states->width) };
        if (team_run_rows(&forward->pass.team, batch->tokens, embed_token, &job, err) ||
            store_rows(forward, states, batch->first, job.out, err))
            return -1;
    }
    return 0;
}

int forward_open_states(const struct forward *forward, struct states *states, size_t width,
                        struct error *err)
{
    if (states_open(states, forward->samples->ids.count, width, forward->spill_folder, err))
        return -1;
    if (states->values)
        team_touch(&forward->pass.team, states->values, states->tokens * width);
    return 0;
}

/* They last from one sublayer to the next, since fresh pages are slow to come by. */
static int keep_open(const struct forward *forward, struct states *states, size_t width,
                     struct error *err)
{
    if (states->width == width)
        return 0;
    states_close(states);
    return forward_open_states(forward, states, width, err);
}

int forward_begin(struct forward *forward, const struct model *model,
                  const struct sublayer *sublayer, struct states *states, size_t tokens,
                  struct error *err)
{
    const struct architecture *architecture = &model->architecture;
    struct pass *pass = &forward->pass;

    expect_sublayer(model, sublayer);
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
    forward->token_count = tokens;
    if (!sublayer->expert_count)
        return 0;
    pass->picks = allocate(tokens * architecture->routing.top_k, sizeof *pass->picks);
    if (keep_open(forward, &forward->normed, architecture->hidden, err))
        return -1;
    if (!sums_experts_first(sublayer))
        return 0;
    if (keep_open(forward, &forward->routed, architecture->hidden, err))
        return -1;
    return keep_open(forward, &forward->held, architecture->hidden, err);
}

void forward_end(struct forward *forward)
{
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
    return team_run_rows(&pass->team, load.rows.rows, load_token, &load, err);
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
        (sublayer->expert_count && store_rows(forward, &forward->normed, batch->first, x, err)))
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
    pass->expert = expert;
    pass->out = pass->is_in_wave ? rows_of(forward->wave_rows, first - forward->wave_start, count)
                                 : pass_take(pass, count, forward->normed.width);
    struct transfer load = { &forward->normed, pass->tokens,
                             .rows = pass_take(pass, count, forward->normed.width) };

    if (team_run_rows(&pass->team, count, load_token, &load, err))
        return -1;
    return block->kind->run(pass, block, load.rows, pass->out, err);
}

static int add_to_token(void *context, struct worker *worker, size_t row)
{
    const struct transfer *job = context;
    struct states *states = job->states;
    size_t token = job->tokens[row], width = states->width;
    struct matrix sum =
        matrix_of(states->values ? states->values + token * width : worker->scratch, 1, width);

    if (!states->values && states_load(states, token, sum, &worker->err))
        return -1;
    add_scaled(sum.values, row_of(job->rows, row), width,
               job->weights ? job->row_scale * job->weights[row] : job->row_scale);
    if (job->sum_scale != 1)
        scale_all(sum.values, width, job->sum_scale);
    pass_note_row_peak(job->pass, sum.values, width);
    return states->values ? 0 : states_store(states, token, sum, &worker->err);
}

/* states = scalar * (states + output_scale * output_norm(out)) */
static int add_block_output(struct forward *forward, struct pass *pass, struct error *err)
{
    const struct sublayer *sublayer = pass->sublayer;
    const struct tensor *scalar = sublayer->scalar.weight;
    struct transfer add = { forward->states, pass->tokens,
                            pass->out,       .row_scale = (float)pass->architecture->output_scale,
                            .sum_scale = 1,  .pass = pass };

    if (scalar &&
        reader_read_at(&team_worker(&pass->team)->reader, scalar, 0, &add.sum_scale, 1, err))
        return -1;
    if (sublayer->output_norm.weight &&
        apply_norm(pass, &sublayer->output_norm, pass->architecture->epsilon, pass->out, pass->out,
                   err))
        return -1;
    if (!sublayer->connection.kind)
        return team_run_rows(&pass->team, add.rows.rows, add_to_token, &add, err);
    if (hyper_write(pass, &sublayer->connection, add.states, pass->tokens[0], add.rows, err))
        return -1;
    pass_note_peak(pass, pass->out);
    return 0;
}

static int add_to_share(void *context, struct worker *worker, size_t item)
{
    const struct transfer *job = context;
    size_t first = item * job->share;

    for (size_t row = 0; row < job->rows.rows; row++)
        if (job->tokens[row] >= first && job->tokens[row] < first + job->share &&
            add_to_token(context, worker, row))
            return -1;
    return 0;
}

int forward_add_expert_outputs(struct forward *forward, size_t first, struct matrix outputs,
                               struct error *err)
{
    struct pass *pass = &forward->pass;
    struct transfer add = {
        sums_experts_first(pass->sublayer) ? &forward->routed : forward->states,
        forward->queue.tokens + first,
        outputs,
        .weights = forward->queue.weights + first,
        .row_scale = (float)pass->architecture->output_scale,
        .sum_scale = 1,
        .pass = pass,
        .share = divide_up(forward->token_count, MAX(2 * (size_t)pass->team.size, 64)),
    };

    return team_run(&pass->team, divide_up(forward->token_count, add.share), add_to_share, &add,
                    err);
}

/* Keeps the block's output until the experts' sum, which starts at zero, is whole. */
static int hold_output(struct forward *forward, struct pass *pass, struct error *err)
{
    struct matrix out = pass->out;

    if (store_rows(forward, &forward->held, pass->batch->first, out, err))
        return -1;
    memset(out.values, 0, out.rows * out.cols * sizeof(float));
    return store_rows(forward, &forward->routed, pass->batch->first, out, err);
}

/* The block's output is then held + routed_norm(routed), if there is such a norm. */
static int add_held_output(struct forward *forward, struct error *err)
{
    struct pass *pass = &forward->pass;
    const struct module *norm = &pass->sublayer->routed_norm;
    size_t tokens = forward->token_count, width = forward->held.width;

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
    }
    return 0;
}

int forward_add_output(struct forward *forward, struct pass *pass, struct error *err)
{
    pass_note_peak(pass, pass->out);
    if (pass->is_in_wave)
        return 0;
    if (!pass->batch)
        return forward_add_expert_outputs(forward, pass->tokens - forward->queue.tokens, pass->out,
                                          err);
    return sums_experts_first(pass->sublayer) ? hold_output(forward, pass, err)
                                              : add_block_output(forward, pass, err);
}

int forward_each_expert(struct forward *forward, expert_task *task, void *context,
                        struct error *err)
{
    struct pass *pass = &forward->pass;

    if (!pass->sublayer->expert_count)
        return 0;
    forward->queue =
        expert_queue_make(&pass->architecture->routing, pass->picks, forward->token_count);
    int status = run_expert_waves(forward, task, context, err);

    expert_queue_free(&forward->queue);
    return !status && sums_experts_first(pass->sublayer) ? add_held_output(forward, err) : status;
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

static void finish_logits(void *context, size_t row)
{
    const struct row_job *job = context;
    const struct architecture *sizes = job->pass->architecture;

    if (sizes->logit_scale != 1)
        scale_all(row_of(job->out, row), job->out.cols, (float)sizes->logit_scale);
    if (sizes->logit_cap != 0)
        soft_cap(row_of(job->out, row), job->out.cols, (float)sizes->logit_cap);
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
    pass_for_rows(pass, finish_logits, (struct row_job){ .out = logits });
    return 0;
}
