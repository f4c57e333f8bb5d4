#include "src/model/forward.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "quant/layer_math.h"
#include "src/model/blocks.h"

/* A little over 2,048, so that a few short samples do not cost a pass of their own. A longer sample
 * is a batch by itself. */
enum { BATCH_TOKENS = 2 * TILE_TOKENS };

/* Each matrix in the pool starts on a cache line. */
enum { POOL_ALIGNMENT = 16, MAX_POOL_MATRICES = 16 };

struct embedding {
    const struct tensor *table;
    const uint32_t *ids;
    struct matrix out;
};

/* A batch's states, and what a block adds to them. */
struct residual {
    struct states *states;
    size_t first;
    struct matrix hidden, out;
    float *energies;
};

static size_t longest_of(const struct sample_set *samples)
{
    size_t longest = 0;

    for (size_t i = 0; i < samples->all.count; i++)
        longest = MAX(longest, samples->all.items[i].length);
    return longest;
}

struct forward_size forward_size_of(const struct model *model, const struct sample_set *samples)
{
    const struct architecture *sizes = &model->architecture;
    size_t longest = longest_of(samples);
    size_t tokens = MAX(longest, MIN(samples->ids.count, (size_t)BATCH_TOKENS));
    size_t inner = MAX(sizes->intermediate, MAX(sizes->expert_width, sizes->shared_width));
    size_t block = MAX(attention_pool_width(sizes), 2 * inner + sizes->routing.experts);
    /* Any wider input is staged in the place of matrices that are dropped by then. */
    size_t staged = MAX(sizes->hidden, MAX(sizes->q_rank, sizes->kv_rank));
    size_t widest = MAX(MAX(staged, inner), sizes->heads * sizes->value_width);

    return (struct forward_size){
        .pool_values = staged_stride(tokens) * (3 * sizes->hidden + block + staged) +
                       (size_t)POOL_ALIGNMENT * MAX_POOL_MATRICES,
        .scratch_values =
            MAX((size_t)LINEAR_SCRATCH, MAX(QUERY_TILE * longest, STAGED_TOKENS * widest)),
        .turn_values = rope_table_values(&sizes->rope, longest),
        .routing_bytes = samples->ids.count * experts_bytes_per_token(sizes),
        .normed_bytes =
            sizes->routing.experts ? samples->ids.count * sizes->hidden * sizeof(float) : 0,
    };
}

uint64_t forward_fixed_bytes(struct forward_size size)
{
    return (size.pool_values + size.turn_values) * sizeof(float) + size.routing_bytes;
}

struct forward forward_make(struct forward_size size, const struct sample_set *samples,
                            unsigned workers, const struct kernels *kernels)
{
    struct forward forward = {
        .team = team_make(workers, size.scratch_values, kernels),
        .samples = samples,
        .longest_sample = longest_of(samples),
        .tokens = allocate(samples->ids.count, sizeof(uint32_t)),
        .energies = allocate_floats(samples->ids.count),
        .pool = allocate_floats(size.pool_values),
        .pool_size = size.pool_values,
        .turns = allocate_floats(size.turn_values),
    };
    struct batch *batch = NULL;

    for (size_t i = 0; i < samples->ids.count; i++)
        forward.tokens[i] = (uint32_t)i;
    for (size_t i = 0; i < samples->all.count; i++) {
        const struct sample *sample = &samples->all.items[i];
        if (!batch || batch->tokens + sample->length > BATCH_TOKENS)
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
    team_free(&forward->team);
    free(forward->batches.items);
    free(forward->tokens);
    free(forward->energies);
    free(forward->pool);
    free(forward->turns);
}

struct matrix forward_take(struct forward *forward, size_t rows, size_t cols)
{
    struct matrix taken = matrix_of(forward->pool + forward->pool_used, rows, cols);

    forward->pool_used += round_up(rows * cols, POOL_ALIGNMENT);
    assert(forward->pool_used <= forward->pool_size);
    return taken;
}

void forward_drop(struct forward *forward, struct matrix taken)
{
    forward->pool_used = taken.values - forward->pool;
}

int forward_project(struct forward *forward, struct matrix x, const struct projection *projections,
                    size_t count, struct error *err)
{
    struct matrix staged = forward_take(forward, x.cols, staged_stride(x.rows));
    int status = project(&forward->team, x, cols_of(staged, 0, x.rows), projections, count, err);

    forward_drop(forward, staged);
    return status;
}

static void norm_bare(const struct forward *forward, double epsilon, struct matrix x,
                      struct matrix out)
{
#pragma omp parallel for num_threads(forward->team.size)
    for (size_t row = 0; row < x.rows; row++)
        rms_norm(row_of(out, row), row_of(x, row), NULL, x.cols, (float)epsilon);
}

int forward_norm(struct forward *forward, const struct place *place, double epsilon,
                 struct matrix x, struct matrix out, const uint32_t *tokens, struct error *err)
{
    struct observer *observer = forward->observer;
    struct sighting sighting = { .place = place, .x = out, .tokens = tokens };
    bool is_bare = observer && observer->wants_bare(observer, place);

    if (is_bare) {
        norm_bare(forward, epsilon, x, out);
        observer->see(observer, &sighting);
    }
    if (apply_norm(&forward->team, place->norm, epsilon, x, out, err))
        return -1;
    if (observer && !is_bare)
        observer->see(observer, &sighting);
    return 0;
}

int forward_project_out(struct forward *forward, const struct sighting *input, struct error *err)
{
    if (forward_project(forward, input->x,
                        &(struct projection){ input->place->consumers[0], input->out }, 1, err))
        return -1;
    if (forward->observer)
        forward->observer->see(forward->observer, input);
    return 0;
}

void forward_see_output(struct forward *forward, struct matrix values)
{
    if (forward->observer)
        forward->observer->see_output(forward->observer, values);
}

int forward_finish(struct forward *forward, const struct place *place, struct error *err)
{
    return forward->observer && place ? forward->observer->finish(forward->observer, place, err)
                                      : 0;
}

static int embed_token(void *context, struct worker *worker, size_t token)
{
    const struct embedding *job = context;
    return reader_read_at(&worker->reader, job->table, job->ids[token] * job->out.cols,
                          row_of(job->out, token), job->out.cols, &worker->err);
}

int forward_embed(struct forward *forward, const struct model *model, struct states *states,
                  struct error *err)
{
    for (size_t i = 0; i < forward->batches.count; i++) {
        const struct batch *batch = &forward->batches.items[i];
        forward->pool_used = 0;
        struct embedding job = { model->embedding.linear->tensor,
                                 forward->samples->ids.items + batch->first,
                                 forward_take(forward, batch->tokens, states->width) };
        if (team_run(&forward->team, batch->tokens, embed_token, &job, err) ||
            states_store(states, batch->first, job.out, err))
            return -1;
    }
    return 0;
}

static int run_kind(struct forward *forward, const struct model *model, const struct block *block,
                    const struct batch *batch, struct matrix x, struct matrix out,
                    struct error *err)
{
    if (block->kind == BLOCK_MLP)
        return run_mlp(forward, &block->mlp, forward->tokens + batch->first, x, out, err);
    return (block->kind == BLOCK_ATTENTION ? run_attention : run_router)(forward, model, block,
                                                                         batch, x, out, err);
}

static int load_token(void *context, struct worker *worker, size_t row)
{
    const struct residual *job = context;
    struct matrix state = rows_of(job->hidden, row, 1);

    if (states_load(job->states, job->first + row, state, &worker->err))
        return -1;
    job->energies[job->first + row] = sum_of_squares(state.values, state.cols) / (float)state.cols;
    return 0;
}

static int add_to_token(void *context, struct worker *worker, size_t row)
{
    const struct residual *job = context;
    struct matrix state = rows_of(job->hidden, row, 1);

    add_scaled(state.values, row_of(job->out, row), state.cols, 1);
    return states_store(job->states, job->first + row, state, &worker->err);
}

static int run_batch(struct forward *forward, const struct model *model, const struct block *block,
                     const struct batch *batch, struct states *states, struct error *err)
{
    forward->pool_used = 0;
    struct matrix hidden = forward_take(forward, batch->tokens, states->width);
    struct matrix x = forward_take(forward, batch->tokens, states->width);
    struct matrix out = forward_take(forward, batch->tokens, states->width);
    struct residual job = { states, batch->first, hidden, out, forward->energies };

    if (team_run(&forward->team, batch->tokens, load_token, &job, err) ||
        forward_norm(forward, block->input, model->architecture.epsilon, hidden, x,
                     forward->tokens + batch->first, err) ||
        run_kind(forward, model, block, batch, x, out, err) ||
        team_run(&forward->team, batch->tokens, add_to_token, &job, err))
        return -1;
    forward_see_output(forward, out);
    forward_see_output(forward, hidden);
    return 0;
}

static int run_batches(struct forward *forward, const struct model *model,
                       const struct block *block, const struct batch *batches, size_t count,
                       struct states *states, struct error *err)
{
    const struct place *places[] = { block->input, block->attention.q_latent,
                                     block->attention.mixed, block->mlp.inner };

    for (size_t i = 0; i < count; i++)
        if (run_batch(forward, model, block, &batches[i], states, err))
            return -1;
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (forward_finish(forward, places[i], err))
            return -1;
    return 0;
}

int forward_block(struct forward *forward, const struct model *model, const struct block *block,
                  const struct batch *batches, size_t count, struct states *states,
                  struct error *err)
{
    size_t tokens = batches[count - 1].first + batches[count - 1].tokens;

    if (block->kind == BLOCK_ATTENTION)
        checkpoint_spare_cache(model->checkpoint);
    if (forward->turns_model != model)
        rope_fill_table(&model->architecture.rope, forward->turns, forward->longest_sample);
    forward->turns_model = model;
    if (block->kind != BLOCK_EXPERTS)
        return run_batches(forward, model, block, batches, count, states, err);

    forward->picks = allocate(tokens * model->architecture.routing.picks, sizeof *forward->picks);
    bool failed =
        states_open(&forward->normed, tokens, states->width, forward->spill_folder, err) ||
        run_batches(forward, model, block, batches, count, states, err) ||
        run_experts(forward, model, block, tokens, states, err);
    states_close(&forward->normed);
    free(forward->picks);
    return failed ? -1 : 0;
}

int forward_logits(struct forward *forward, const struct model *model, const struct states *states,
                   size_t first, struct matrix logits, struct error *err)
{
    forward->pool_used = 0;
    struct matrix x = forward_take(forward, logits.rows, states->width);

    if (states_load(states, first, x, err) ||
        apply_norm(&forward->team, &model->final_norm, model->architecture.epsilon, x, x, err))
        return -1;
    return forward_project(forward, x, &(struct projection){ &model->head, logits }, 1, err);
}
