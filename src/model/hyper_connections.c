#include "src/model/hyper_connections.h"

#include <math.h>
#include <string.h>

#include "quant/gemm.h"
#include "quant/layer_math.h"

enum { ITEM_TOKENS = 16, MAX_FACTORS = (2 + MAX_STREAMS) * MAX_STREAMS };

/* The groups of factors, in their order. Each has one scale. The head has only the first. */
enum { PRE, POST, MIX, GROUP_COUNT };

enum { STATE, FACTORS, SCALES };
enum { PROJECTION, BASES, SCALE, PART_KINDS };

#define PARTS(prefix)                                                                 \
    (const struct block_part[])                                                       \
    {                                                                                 \
        [PROJECTION] = { prefix "_fn", PART_MATRIX, .rows = FACTORS, .cols = STATE }, \
        [BASES] = { prefix "_base", PART_VECTOR, .rows = FACTORS },                   \
        [SCALE] = { prefix "_scale", PART_VECTOR, .rows = SCALES },                   \
    }

struct hyper_job {
    const struct architecture *sizes;
    const struct module *modules;
    const struct states *states;
    size_t first;
    struct matrix rows;
    float *energies;        /* to fill in, or NULL */
    struct states *written; /* the same states, or NULL */
};

/* Some tokens, in a worker's scratch. */
struct item {
    size_t first_row; /* among the job's */
    struct matrix states, logits;
    float *spare; /* as wide as a state */
};

static struct block_sizes measure(const struct architecture *sizes)
{
    uint64_t streams = sizes->hyper.streams;

    return (struct block_sizes){ .of = { [STATE] = state_width(sizes),
                                         [FACTORS] = (2 + streams) * streams,
                                         [SCALES] = GROUP_COUNT } };
}

static struct block_sizes measure_head(const struct architecture *sizes)
{
    return (struct block_sizes){
        .of = { [STATE] = state_width(sizes), [FACTORS] = sizes->hyper.streams, [SCALES] = 1 }
    };
}

const struct block_kind attention_connection = { PARTS("hc_attn"), PART_KINDS, .measure = measure };
const struct block_kind mlp_connection = { PARTS("hc_ffn"), PART_KINDS, .measure = measure };
const struct block_kind head_connection = { PARTS("hc_head"), PART_KINDS, .measure = measure_head };

size_t hyper_scratch_values(const struct architecture *sizes)
{
    size_t factors = measure(sizes).of[FACTORS];

    return factors ? (ITEM_TOKENS + factors) * state_width(sizes) + ITEM_TOKENS * factors : 0;
}

const struct tensor *hyper_projection(const struct block *connection)
{
    return connection->modules[PROJECTION].weight;
}

static float mean_square(const float *x, size_t n)
{
    return sum_of_squares(x, n) / (float)n;
}

static float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

/* logits = scale * fn · norm(state) + base. They cost little beside a block, so reading and
 * writing each compute them, and nothing is kept for a token. */
static int load_item(struct item *item, const struct hyper_job *job, struct worker *worker,
                     size_t index)
{
    const struct module *modules = job->modules;
    size_t width = job->states->width, factors = modules[BASES].weight->cols;
    size_t first = index * ITEM_TOKENS, tokens = MIN(job->rows.rows - first, (size_t)ITEM_TOKENS);
    struct matrix fn = matrix_of(worker->scratch, factors, width);
    struct matrix states = matrix_of(row_of(fn, factors), tokens, width);
    struct matrix logits = matrix_of(row_of(states, tokens), tokens, factors);
    struct reader *reader = &worker->reader;
    struct error *err = &worker->err;
    float bases[MAX_FACTORS], scales[GROUP_COUNT];

    *item = (struct item){ first, states, logits, .spare = fn.values };
    if (reader_read_tile(reader, modules[PROJECTION].weight, 0, 0, fn, err) ||
        reader_read_at(reader, modules[BASES].weight, 0, bases, factors, err) ||
        reader_read_at(reader, modules[SCALE].weight, 0, scales, modules[SCALE].weight->cols,
                       err) ||
        states_load(job->states, job->first + first, states, err))
        return -1;
    multiply_transposed(logits, states, fn, false);
    for (size_t token = 0; token < tokens; token++) {
        float *row = row_of(logits, token);
        float rms = sqrtf(mean_square(row_of(states, token), width) + (float)job->sizes->epsilon);
        for (size_t i = 0; i < factors; i++)
            row[i] =
                row[i] / rms * scales[MIN(i / job->sizes->hyper.streams, (size_t)MIX)] + bases[i];
    }
    return 0;
}

static float post_of(const float *logits, size_t streams, size_t stream)
{
    return 2 * sigmoid(logits[POST * streams + stream]);
}

static float energy_of(const float *state, size_t width, const float *logits, size_t streams)
{
    float post[MAX_STREAMS];

    for (size_t i = 0; i < streams; i++)
        post[i] = post_of(logits, streams, i);
    return mean_square(state, width) / (mean_square(post, streams) + 1e-20f);
}

static int read_streams(void *context, struct worker *worker, size_t index)
{
    const struct hyper_job *job = context;
    const struct hyper_connections *hyper = &job->sizes->hyper;
    size_t hidden = job->rows.cols;
    struct item item;

    if (load_item(&item, job, worker, index))
        return -1;
    for (size_t token = 0; token < item.states.rows; token++) {
        const float *state = row_of(item.states, token), *logits = row_of(item.logits, token);
        float *sum = row_of(job->rows, item.first_row + token);
        memset(sum, 0, hidden * sizeof *sum);
        for (size_t i = 0; i < hyper->streams; i++)
            add_scaled(sum, state + i * hidden, hidden, sigmoid(logits[i]) + hyper->epsilon);
        if (job->energies)
            job->energies[item.first_row + token] =
                energy_of(state, item.states.cols, logits, hyper->streams);
    }
    return 0;
}

/* Divides each row, or each column, by its sum. Its values are `step` apart. */
static void normalize_lines(float *mix, const struct hyper_connections *hyper, size_t line_step,
                            size_t step)
{
    for (size_t line = 0; line < hyper->streams; line++) {
        float *values = mix + line * line_step, sum = 0;
        for (size_t i = 0; i < hyper->streams; i++)
            sum += values[i * step];
        for (size_t i = 0; i < hyper->streams; i++)
            values[i * step] /= sum + hyper->epsilon;
    }
}

/* Turns logits into a matrix whose rows and columns each sum to about 1. */
static void sinkhorn(float *mix, const struct hyper_connections *hyper)
{
    size_t n = hyper->streams;

    for (size_t row = 0; row < n; row++)
        softmax(mix + row * n, n, 1);
    for (size_t i = 0; i < n * n; i++)
        mix[i] += hyper->epsilon;
    for (size_t step = 0; step < hyper->steps; step++) {
        if (step) /* the softmax has done the first */
            normalize_lines(mix, hyper, n, 1);
        normalize_lines(mix, hyper, 1, n);
    }
}

static int write_streams(void *context, struct worker *worker, size_t index)
{
    const struct hyper_job *job = context;
    size_t streams = job->sizes->hyper.streams, hidden = job->rows.cols;
    struct item item;

    if (load_item(&item, job, worker, index))
        return -1;
    for (size_t token = 0; token < item.states.rows; token++) {
        float *state = row_of(item.states, token), *logits = row_of(item.logits, token);
        float *mix = logits + MIX * streams;
        sinkhorn(mix, &job->sizes->hyper);
        memset(item.spare, 0, item.states.cols * sizeof(float));
        for (size_t to = 0; to < streams; to++) {
            float *sum = item.spare + to * hidden;
            for (size_t from = 0; from < streams; from++)
                add_scaled(sum, state + from * hidden, hidden, mix[from * streams + to]);
            add_scaled(sum, row_of(job->rows, item.first_row + token), hidden,
                       post_of(logits, streams, to));
        }
        memcpy(state, item.spare, item.states.cols * sizeof(float));
    }
    return states_store(job->written, job->first + item.first_row, item.states, &worker->err);
}

int hyper_read(struct pass *pass, const struct block *connection, const struct states *states,
               size_t first, struct matrix hidden, float *energies, struct error *err)
{
    struct hyper_job job = { pass->architecture, connection->modules, states, first,
                             .rows = hidden };

    job.energies = energies;
    return team_run(&pass->team, divide_up(hidden.rows, ITEM_TOKENS), read_streams, &job, err);
}

int hyper_write(struct pass *pass, const struct block *connection, struct states *states,
                size_t first, struct matrix out, struct error *err)
{
    struct hyper_job job = { pass->architecture, connection->modules, states, first, out,
                             .written = states };

    return team_run(&pass->team, divide_up(out.rows, ITEM_TOKENS), write_streams, &job, err);
}
