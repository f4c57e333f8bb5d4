/* Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. Queries, keys and values pass a
 * short causal convolution; each value head then keeps a state of fixed size in place of a cache.
 * Its output is normed, and gated by z. The full layers of these families have ordinary attention.
 */
#include <math.h>
#include <string.h>

#include "quant/delta_rule.h"
#include "src/model/products.h"

#define L2_EPSILON 1e-6f

enum { MAX_DELTA_WIDTH = 512, MAX_TAPS = 16 };

_Static_assert(MAX_DELTA_WIDTH *(MAX_DELTA_WIDTH + 4 * (MAX_TAPS + 1)) <= LINEAR_SCRATCH,
               "a worker's scratch holds a head");

enum {
    HIDDEN,
    CHANNELS,
    TAPS,
    HEADS,
    HEAD_WIDTH,
    VALUES,
    QKV_ROWS,
    Z_ROWS,
    GATE_ROWS,
    QKVZ_ROWS,
    BA_ROWS
};
enum { QKV, Z, B, A, QKVZ, BA, CONVOLUTION, A_LOG, DT_BIAS, NORM, OUT };

// clang-format off
static const struct block_part parts[] = {
    [QKV] =  { "in_proj_qkv", .rows = QKV_ROWS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [Z] =    { "in_proj_z", .rows = Z_ROWS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [B] =    { "in_proj_b", .rows = GATE_ROWS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [A] =    { "in_proj_a", .rows = GATE_ROWS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [QKVZ] = { "in_proj_qkvz", .rows = QKVZ_ROWS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [BA] =   { "in_proj_ba", .rows = BA_ROWS, .cols = HIDDEN, .reads = BLOCK_INPUT },

    [CONVOLUTION] = { "conv1d", PART_CONVOLUTION, .rows = CHANNELS, .cols = TAPS },
    [A_LOG] =   { "A_log", PART_VECTOR, .rows = HEADS, .is_16_bit = true },
    [DT_BIAS] = { "dt_bias", PART_VECTOR, .rows = HEADS, .is_16_bit = true },
    [NORM] =    { "norm", PART_NORM, .rows = HEAD_WIDTH },
    [OUT] =     { "out_proj", .rows = HIDDEN, .cols = VALUES, .reads = NORM,
                  .writes = SPACE_STREAM },
};
// clang-format on

struct scan_job {
    const struct pass *pass;
    const struct module *modules;
    struct matrix qkvz, ba; /* the outputs of the projections */
    struct matrix mixed;
};

/* The first columns of a value head's inputs, in qkvz and in ba. */
struct head_columns {
    size_t q, k, v, z, b, a;
};

static void read_heads(struct architecture *out, const struct settings *settings)
{
    struct delta_heads *delta = &out->delta;

    attention_block.read(out, settings);
    delta->key_heads = read_size(settings, "linear_num_key_heads", 0, MAX_WIDTH / MAX_DELTA_WIDTH);
    delta->value_heads =
        read_size(settings, "linear_num_value_heads", 0, MAX_WIDTH / MAX_DELTA_WIDTH);
    delta->key_width = read_size(settings, "linear_key_head_dim", 0, MAX_DELTA_WIDTH);
    delta->value_width = read_size(settings, "linear_value_head_dim", 0, MAX_DELTA_WIDTH);
    delta->taps = read_size(settings, "linear_conv_kernel_dim", 0, MAX_TAPS);
    if (delta->value_heads % delta->key_heads && !has_error(settings->err))
        bad_setting(settings, "linear_num_key_heads", "a divisor of linear_num_value_heads");
}

static struct block_sizes measure_with(const struct architecture *sizes, bool is_packed)
{
    const struct delta_heads *delta = &sizes->delta;
    uint64_t heads = delta->value_heads, values = heads * delta->value_width;
    uint64_t channels = 2 * delta->key_heads * delta->key_width + values;
    struct block_sizes block = {
        .of = { [HIDDEN] = sizes->hidden,
                [CHANNELS] = channels,
                [TAPS] = delta->taps,
                [HEADS] = heads,
                [HEAD_WIDTH] = delta->value_width,
                [VALUES] = values },
        .pool_width = channels + 2 * values + 2 * heads,
        .fixed_parts = 1u << NORM, /* all heads share its weight */
    };

    if (is_packed) {
        block.of[QKVZ_ROWS] = channels + values;
        block.of[BA_ROWS] = 2 * heads;
    } else {
        block.of[QKV_ROWS] = channels;
        block.of[Z_ROWS] = values;
        block.of[GATE_ROWS] = heads;
    }
    return block;
}

/* All queries, all keys, all values, all of z. The convolution's channels are always so. */
static struct head_columns separate_columns(const struct delta_heads *delta, size_t head)
{
    size_t keys = delta->key_heads * delta->key_width,
           values = delta->value_heads * delta->value_width;
    size_t q = head / (delta->value_heads / delta->key_heads) * delta->key_width;
    size_t v = 2 * keys + head * delta->value_width;

    return (struct head_columns){ q, keys + q, v, v + values, head, delta->value_heads + head };
}

/* For each key head: its query, its key, and the values and z of the heads that share it. */
static struct head_columns packed_columns(const struct delta_heads *delta, size_t head)
{
    size_t sharing = delta->value_heads / delta->key_heads, values = sharing * delta->value_width;
    size_t q = head / sharing * 2 * (delta->key_width + values);
    size_t v = q + 2 * delta->key_width + head % sharing * delta->value_width;
    size_t b = head / sharing * 2 * sharing + head % sharing;

    return (struct head_columns){ q, q + delta->key_width, v, v + values, b, b + sharing };
}

/* Some channels of the convolution, over one sample. */
struct convolution {
    struct matrix x;    /* [tokens, channels] */
    struct matrix taps; /* [taps, channels]; the last is for the token itself */
    float *out;
};

static int convolution_open(struct convolution *convolution, const struct scan_job *job,
                            struct worker *worker, struct matrix x, size_t first_channel,
                            float **scratch)
{
    const struct tensor *weight = job->modules[CONVOLUTION].weight;

    struct matrix taps = matrix_of(*scratch + x.cols, weight->cols, x.cols);
    struct matrix stored = matrix_of(row_of(taps, taps.rows), x.cols, weight->cols);

    *convolution = (struct convolution){ x, taps, *scratch };
    *scratch = stored.values;
    if (reader_read_tile(&worker->reader, weight, first_channel, 0, stored, &worker->err))
        return -1;
    transpose(taps, stored);
    return 0;
}

/* silu(convolution), at one position */
static float *convolve(const struct convolution *convolution, size_t position)
{
    size_t width = convolution->x.cols, taps = convolution->taps.rows;
    float *out = convolution->out;

    memset(out, 0, width * sizeof *out);
    for (size_t back = 0; back < taps && back <= position; back++) {
        const float *x = row_of(convolution->x, position - back);
        const float *tap = row_of(convolution->taps, taps - 1 - back);
        for (size_t i = 0; i < width; i++)
            out[i] += x[i] * tap[i];
    }
    multiply_by_sigmoid(out, out, width);
    return out;
}

static float *set_length(float *x, size_t n, float length)
{
    scale_all(x, n, length / sqrtf(sum_of_squares(x, n) + L2_EPSILON));
    return x;
}

static float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

static int scan_head(void *context, struct worker *worker, size_t item)
{
    const struct scan_job *job = context;
    const struct batch *batch = job->pass->batch;
    const struct delta_heads *delta = &job->pass->architecture->delta;
    size_t head = item % delta->value_heads, keys = delta->key_width, values = delta->value_width;
    struct sample sample = batch->samples[item / delta->value_heads];
    size_t start = sample.first - batch->first;
    struct head_columns channels = separate_columns(delta, head);
    struct head_columns at = job->modules[QKVZ].weight ? packed_columns(delta, head) : channels;
    struct matrix qkvz = rows_of(job->qkvz, start, sample.length),
                  state = matrix_of(worker->scratch, keys, values);
    float *scratch = worker->scratch + keys * values, log_rate, step_bias;
    struct convolution q, k, v;

    if (convolution_open(&q, job, worker, cols_of(qkvz, at.q, keys), channels.q, &scratch) ||
        convolution_open(&k, job, worker, cols_of(qkvz, at.k, keys), channels.k, &scratch) ||
        convolution_open(&v, job, worker, cols_of(qkvz, at.v, values), channels.v, &scratch) ||
        reader_read_at(&worker->reader, job->modules[A_LOG].weight, head, &log_rate, 1,
                       &worker->err) ||
        reader_read_at(&worker->reader, job->modules[DT_BIAS].weight, head, &step_bias, 1,
                       &worker->err))
        return -1;
    memset(state.values, 0, keys * values * sizeof(float));
    for (size_t position = 0; position < sample.length; position++) {
        const float *ba = row_of(job->ba, start + position);
        float *out = row_of(job->mixed, start + position) + head * values,
              *z = row_of(qkvz, position) + at.z;
        struct delta_token token = {
            .query = set_length(convolve(&q, position), keys, 1 / sqrtf((float)keys)),
            .key = set_length(convolve(&k, position), keys, 1),
            .value = convolve(&v, position),
            .decay = expf(-expf(log_rate) * softplus(ba[at.a] + step_bias)),
            .strength = 1 / (1 + expf(-ba[at.b])),
        };
        delta_rule_step(state, token, out);
        rms_norm(out, out, NULL, values, (float)job->pass->architecture->epsilon);
        multiply_each(out, out, z, values);
        multiply_by_sigmoid(out, z, values);
    }
    return 0;
}

/* `in` is one row, as wide as a head. */
static void weigh_token(void *context, size_t token)
{
    const struct row_job *job = context;
    float *row = row_of(job->out, token);

    for (size_t at = 0; at < job->out.cols; at += job->in.cols)
        multiply_each(row + at, row + at, job->in.values, job->in.cols);
}

/* Unlike the family's other norms, this one multiplies by its weight alone. */
static int weigh_heads(struct pass *pass, const struct tensor *weight, struct matrix mixed,
                       struct error *err)
{
    struct worker *worker = team_worker(&pass->team);

    if (reader_read_at(&worker->reader, weight, 0, worker->scratch, weight->cols, err))
        return -1;
    pass_for_rows(pass, weigh_token,
                  (struct row_job){ mixed, .in = matrix_of(worker->scratch, 1, weight->cols) });
    return 0;
}

static int project_inputs(struct pass *pass, const struct scan_job *job, struct matrix x,
                          struct error *err)
{
    const struct module *modules = job->modules;
    size_t channels = modules[CONVOLUTION].weight->rows, heads = job->ba.cols / 2;
    struct projection packed[] = { { &modules[QKVZ], job->qkvz }, { &modules[BA], job->ba } };
    struct projection separate[] = { { &modules[QKV], cols_of(job->qkvz, 0, channels) },
                                     { &modules[Z], cols_of(job->qkvz, channels, job->mixed.cols) },
                                     { &modules[B], cols_of(job->ba, 0, heads) },
                                     { &modules[A], cols_of(job->ba, heads, heads) } };

    if (modules[QKVZ].weight)
        return project(pass, x, packed, COUNT_OF(packed), err);
    return project(pass, x, separate, COUNT_OF(separate), err);
}

static int run(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err)
{
    const struct module *modules = block->modules;
    size_t heads = pass->architecture->delta.value_heads, values = modules[OUT].linear->cols;
    struct scan_job job = { pass, modules, .mixed = pass_take(pass, x.rows, values) };

    job.qkvz = pass_take(pass, x.rows, modules[CONVOLUTION].weight->rows + values);
    job.ba = pass_take(pass, x.rows, 2 * heads);
    if (project_inputs(pass, &job, x, err))
        return -1;
    pass_note_peak(pass, job.qkvz);
    if (team_run(&pass->team, pass->batch->sample_count * heads, scan_head, &job, err) ||
        weigh_heads(pass, modules[NORM].weight, job.mixed, err))
        return -1;
    pass_drop(pass, job.qkvz);
    return project_to_stream(pass, &modules[OUT], job.mixed, out, err);
}

static struct block_sizes measure_separate(const struct architecture *sizes)
{
    return measure_with(sizes, false);
}

static struct block_sizes measure_packed(const struct architecture *sizes)
{
    return measure_with(sizes, true);
}

static const struct block_kind *kind_for_layer(const struct architecture *sizes, size_t layer)
{
    return layer < sizes->depth && is_local_layer(sizes, layer) ? sizes->family->attention
                                                                : &attention_block;
}

const struct block_kind delta_net_block = { parts,
                                            COUNT_OF(parts),
                                            .fingerprint = 5,
                                            .name = "linear_attn",
                                            .for_layer = kind_for_layer,
                                            .read = read_heads,
                                            .measure = measure_separate,
                                            .run = run };
const struct block_kind packed_delta_net_block = { parts,
                                                   COUNT_OF(parts),
                                                   .fingerprint = 6,
                                                   .name = "linear_attn",
                                                   .for_layer = kind_for_layer,
                                                   .read = read_heads,
                                                   .measure = measure_packed,
                                                   .run = run };
