/* DeepSeek-V4's attention. All query heads share one head that is both key and value, within a
 * window. Most layers also attend to entries that a compressor pools from 4 or from 128 tokens.
 * Values are rotated by RoPE too, so the output is rotated back. It then passes wo_a, which has a
 * matrix for each group of heads, and wo_b.
 *
 * Where pools are of 4, an indexer picks the entries that a query attends to. In a short sample it
 * picks them all, so it is never run; but it reads the same inputs, and is rescaled with them. */
#include <string.h>

#include "quant/layer_math.h"
#include "src/model/blocks/heads.h"
#include "src/model/products.h"
#include "src/model/settings.h"

/* Tokens to a pool. Short pools overlap: each token has a share in its own and in the next, from
 * two halves of the compressor's output. */
enum { SHORT_POOL = 4, LONG_POOL = 128 };

// clang-format off
enum { HIDDEN, Q_RANK, QUERIES, HEADS, HEAD, GROUP, OUTPUT_RANKS, POOL, POOLED, SHARES,
       INDEX_QUERIES, INDEX_HEADS, INDEX_WIDTH, INDEX_SHARES };
enum { Q_A, Q_NORM, Q_B, KV, KV_NORM, SINKS, O_A, O_B, POOL_KV, POOL_GATE, POOL_BIAS, POOL_NORM,
       INDEX_Q, INDEX_WEIGHTS, INDEX_KV, INDEX_GATE, INDEX_BIAS, INDEX_NORM };

static const struct block_part parts[] = {
    [Q_A] =     { "wq_a", .rows = Q_RANK, .cols = HIDDEN, .reads = BLOCK_INPUT,
                  .writes = SPACE_QUERY_LATENT },
    [Q_NORM] =  { "q_norm", PART_NORM, .rows = Q_RANK, .writes = SPACE_QUERY_LATENT },
    [Q_B] =     { "wq_b", .rows = QUERIES, .cols = Q_RANK, .reads = Q_NORM },
    [KV] =      { "wkv", .rows = HEAD, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [KV_NORM] = { "kv_norm", PART_NORM, .rows = HEAD },
    [SINKS] =   { "attn_sink", PART_VECTOR, .rows = HEADS },
    [O_A] =     { "wo_a", .rows = OUTPUT_RANKS, .cols = GROUP, .reads = FLOAT_INPUT },
    [O_B] =     { "wo_b", .rows = HIDDEN, .cols = OUTPUT_RANKS, .reads = O_A,
                  .writes = SPACE_STREAM },

    [POOL_KV] =   { "compressor.wkv", .rows = SHARES, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [POOL_GATE] = { "compressor.wgate", .rows = SHARES, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [POOL_BIAS] = { "compressor.ape", PART_MATRIX, .rows = POOL, .cols = SHARES },
    [POOL_NORM] = { "compressor.norm", PART_NORM, .rows = POOLED },

    [INDEX_Q] =       { "indexer.wq_b", .rows = INDEX_QUERIES, .cols = Q_RANK, .reads = Q_NORM },
    [INDEX_WEIGHTS] = { "indexer.weights_proj", .rows = INDEX_HEADS, .cols = HIDDEN,
                        .reads = BLOCK_INPUT },
    [INDEX_KV] =      { "indexer.compressor.wkv", .rows = INDEX_SHARES, .cols = HIDDEN,
                        .reads = BLOCK_INPUT },
    [INDEX_GATE] =    { "indexer.compressor.wgate", .rows = INDEX_SHARES, .cols = HIDDEN,
                        .reads = BLOCK_INPUT },
    [INDEX_BIAS] =    { "indexer.compressor.ape", PART_MATRIX, .rows = POOL, .cols = INDEX_SHARES },
    [INDEX_NORM] =    { "indexer.compressor.norm", PART_NORM, .rows = INDEX_WIDTH },
};
// clang-format on

/* ---- Settings ---- */

/* The release has a number for each layer, and transformers a name. -1 for any other entry. */
static int64_t pool_of(const struct architecture *sizes, size_t layer)
{
    if (layer >= sizes->depth)
        return 0;
    if (layer >= json_length(sizes->pools))
        return -1;
    json_object *entry = json_object_array_get_idx(sizes->pools, layer);
    const char *text = json_text(entry) ? json_text(entry) : json_compact(entry);

    if (matches_any(text, LIST("4", "compressed_sparse_attention")))
        return SHORT_POOL;
    if (matches_any(text, LIST("128", "heavily_compressed_attention")))
        return LONG_POOL;
    return matches_any(text, LIST("0", "sliding_attention")) ? 0 : -1;
}

static void read_pools(struct architecture *out, const struct settings *settings)
{
    const char *key = first_key(settings, LIST("layer_types", "compress_ratios"));
    json_object *rates = json_member(settings->config, "compress_rates");
    bool is_known = json_integer(rates, "compressed_sparse_attention", SHORT_POOL) == SHORT_POOL &&
                    json_integer(rates, "heavily_compressed_attention", LONG_POOL) == LONG_POOL;
    bool has_indexer = false;

    out->pools = read_list(settings, key);
    for (size_t layer = 0; layer < out->depth; layer++) {
        is_known &= pool_of(out, layer) >= 0;
        has_indexer |= pool_of(out, layer) == SHORT_POOL;
    }
    if (!is_known) {
        settings->err->is_unsupported = true;
        not_implemented(settings, "compress_ratios", "not 0, 4 or 128 for each layer");
    }
    if (has_indexer) /* A pool that is not full has no entry. */
        out->indexer = (struct indexer){
            .heads = read_size(settings, "index_n_heads", 0, MAX_WIDTH),
            .width = read_size(settings, "index_head_dim", 0, MAX_WIDTH),
            .reach = (read_size(settings, "index_topk", 0, INT32_MAX) + 1) * SHORT_POOL - 1,
        };
}

static void read_heads(struct architecture *out, const struct settings *settings)
{
    out->kv_heads = 1;
    out->head_width = out->value_width = read_size(settings, "head_dim", 0, MAX_WIDTH);
    out->rope.width = read_size(settings, "qk_rope_head_dim", 0, (int64_t)out->head_width);
    out->q_rank = read_size(settings, "q_lora_rank", 0, MAX_WIDTH);
    out->output_groups = read_size(settings, "o_groups", 0, (int64_t)out->heads);
    out->output_rank = read_size(settings, "o_lora_rank", 0, MAX_WIDTH);
    if (out->heads % out->output_groups)
        bad_setting(settings, "o_groups", "a divisor of num_attention_heads");
    read_pools(out, settings);
}

/* ---- Sizes ---- */

static struct block_sizes sizes_with(const struct architecture *sizes, uint64_t pool)
{
    uint64_t head = sizes->head_width, queries = sizes->heads * head;
    uint64_t group = queries / sizes->output_groups;
    uint64_t ranks = sizes->output_groups * sizes->output_rank;
    uint64_t shares = pool == SHORT_POOL ? 2 * head : pool ? head : 0;
    struct indexer indexer = pool == SHORT_POOL ? sizes->indexer : (struct indexer){ 0 };

    return (struct block_sizes){
        .of = { [HIDDEN] = sizes->hidden,
                [Q_RANK] = sizes->q_rank,
                [QUERIES] = queries,
                [HEADS] = sizes->heads,
                [HEAD] = head,
                [GROUP] = group,
                [OUTPUT_RANKS] = ranks,
                [POOL] = pool,
                [POOLED] = pool ? head : 0,
                [SHARES] = shares,
                [INDEX_QUERIES] = indexer.heads * indexer.width,
                [INDEX_HEADS] = indexer.heads,
                [INDEX_WIDTH] = indexer.width,
                [INDEX_SHARES] = 2 * indexer.width },
        /* Each input of a linear once more, for its transpose in a product. */
        .pool_width = 3 * sizes->q_rank + 2 * ranks + queries + group + 2 * head + 2 * shares,
        .scratch_rows = (uint64_t)2 * QUERY_TILE,
    };
}

static struct block_sizes measure_window(const struct architecture *sizes)
{
    return sizes_with(sizes, 0);
}

static struct block_sizes measure_short(const struct architecture *sizes)
{
    return sizes_with(sizes, SHORT_POOL);
}

static struct block_sizes measure_long(const struct architecture *sizes)
{
    return sizes_with(sizes, LONG_POOL);
}

/* ---- The compressor ---- */

struct compressor {
    const struct batch *batch;
    const struct tensor *bias; /* [pool, shares]: added to the gates, by the place in the pool */
    struct matrix values, gates;
    const struct heads *heads;
};

/* Each channel of an entry is a mean of the pool's values, weighted by softmax(gates). */
static void pool_entry(const struct compressor *job, size_t first_token, bool overlaps, float *out)
{
    size_t pool = job->heads->pool, width = job->heads->pooled.cols;
    size_t earlier = overlaps ? pool : 0, own_half = job->values.cols - width;
    float weights[LONG_POOL], values[LONG_POOL];

    for (size_t channel = 0; channel < width; channel++) {
        for (size_t i = 0; i < earlier + pool; i++) {
            size_t token = first_token - earlier + i, col = channel + (i < earlier ? 0 : own_half);
            weights[i] = row_of(job->gates, token)[col];
            values[i] = row_of(job->values, token)[col];
        }
        softmax(weights, earlier + pool, 1);
        out[channel] = 0;
        for (size_t i = 0; i < earlier + pool; i++)
            out[channel] += weights[i] * values[i];
    }
}

static int pool_sample(void *context, struct worker *worker, size_t item)
{
    const struct compressor *job = context;
    struct sample sample = job->batch->samples[item];
    size_t pool = job->heads->pool, shares = job->gates.cols;
    size_t start = sample.first - job->batch->first;
    struct matrix entries = pooled_entries(job->heads, start, sample.length);

    for (size_t place = 0; place < pool; place++) {
        if (reader_read_at(&worker->reader, job->bias, place * shares, worker->scratch, shares,
                           &worker->err))
            return -1;
        for (size_t token = place; token < sample.length; token += pool)
            add_scaled(row_of(job->gates, start + token), worker->scratch, shares, 1);
    }
    for (size_t i = 0; i < entries.rows; i++)
        pool_entry(job, start + i * pool, i && pool == SHORT_POOL, row_of(entries, i));
    return 0;
}

/* An entry has the position of its pool's first token. */
static void rotate_entries(const struct pass *pass, const struct heads *heads)
{
    const struct rope *rope = pass->rope;

    for (size_t i = 0; i < pass->batch->sample_count; i++) {
        struct sample sample = pass->batch->samples[i];
        const float *angles = rope_angles(rope, pass->rope_table, sample.length);
        struct matrix entries =
            pooled_entries(heads, sample.first - pass->batch->first, sample.length);
        for (size_t k = 0; k < entries.rows; k++)
            rope_apply(rope, row_of(entries, k) + entries.cols - rope->width,
                       angles + k * heads->pool * rope->width);
    }
}

static int compress(struct pass *pass, const struct module *modules, struct matrix x,
                    struct heads *heads, struct error *err)
{
    struct compressor job = { pass->batch, modules[POOL_BIAS].weight, .heads = heads };

    heads->pool = job.bias->rows;
    heads->pooled = pass_take(pass, x.rows / heads->pool, heads->shape.width);
    job.values = pass_take(pass, x.rows, job.bias->cols);
    job.gates = pass_take(pass, x.rows, job.bias->cols);
    struct matrix pooled = heads->pooled;
    struct projection both[] = { { &modules[POOL_KV], job.values },
                                 { &modules[POOL_GATE], job.gates } };

    memset(pooled.values, 0, pooled.rows * pooled.cols * sizeof(float)); /* samples leave gaps */
    if (project(pass, x, both, COUNT_OF(both), err) ||
        team_run(&pass->team, pass->batch->sample_count, pool_sample, &job, err) ||
        apply_norm(pass, &modules[POOL_NORM], pass->architecture->epsilon, pooled, pooled, err))
        return -1;
    rotate_entries(pass, heads);
    return 0;
}

/* ---- Running ---- */

static int project_groups(struct pass *pass, const struct module *whole, struct matrix x,
                          struct matrix out, struct error *err)
{
    struct linear linear = *whole->linear;
    struct module module = *whole;

    if (whole->bias)
        return refuse(err, "%s: has a tensor %s, which requant cannot run; use --method rtn",
                      whole->bias->data->file->path, whole->bias->name);
    linear.rows = pass->architecture->output_rank;
    module.linear = &linear;
    for (size_t group = 0; group < pass->architecture->output_groups; group++) {
        linear.first_row = whole->linear->first_row + group * linear.rows;
        if (project_one(pass, &module, cols_of(x, group * linear.cols, linear.cols),
                        cols_of(out, group * linear.rows, linear.rows), err))
            return -1;
    }
    return 0;
}

static int run(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err)
{
    const struct architecture *sizes = pass->architecture;
    const struct module *modules = block->modules;
    size_t width = sizes->head_width, plain = width - sizes->rope.width;
    struct matrix q_latent = pass_take(pass, x.rows, sizes->q_rank);
    struct matrix q_normed = pass_take(pass, x.rows, sizes->q_rank);
    struct matrix reduced = pass_take(pass, x.rows, modules[O_A].linear->rows);
    struct heads heads = { usual_heads(sizes), .sinks = modules[SINKS].weight };

    heads.mixed = heads.q = pass_take(pass, x.rows, sizes->heads * width);
    heads.v = heads.k = pass_take(pass, x.rows, width);
    struct projection first[] = { { &modules[Q_A], q_latent }, { &modules[KV], heads.k } };

    if (project(pass, x, first, COUNT_OF(first), err) ||
        apply_norm(pass, &modules[KV_NORM], sizes->epsilon, heads.k, heads.k, err) ||
        apply_norm(pass, &modules[Q_NORM], sizes->epsilon, q_latent, q_normed, err) ||
        project_one(pass, &modules[Q_B], q_normed, heads.q, err) ||
        (modules[POOL_KV].weight && compress(pass, modules, x, &heads, err)))
        return -1;
    pass_note_peak(pass, heads.q);
    norm_heads(pass, heads.q, heads.q, width);
    apply_rope(pass, heads.q, width, plain);
    apply_rope(pass, heads.k, width, plain);
    if (heads_attend(pass, &heads, err))
        return -1;
    undo_rope(pass, heads.mixed, width, plain);
    if (project_groups(pass, &modules[O_A], heads.mixed, reduced, err))
        return -1;
    return project_to_stream(pass, &modules[O_B], reduced, out, err);
}

#define KIND(number, sizes) \
    parts, COUNT_OF(parts), .fingerprint = (number), .name = "attn", .measure = (sizes), .run = run

static const struct block_kind short_pool_block = { KIND(9, measure_short), .has_pools = true };
static const struct block_kind long_pool_block = { KIND(10, measure_long), .has_pools = true };

static const struct block_kind *kind_for_layer(const struct architecture *sizes, size_t layer)
{
    int64_t pool = pool_of(sizes, layer);

    if (pool <= 0)
        return &pooled_attention_block;
    return pool == SHORT_POOL ? &short_pool_block : &long_pool_block;
}

/* It is also the kind of a layer that has only its window. */
const struct block_kind pooled_attention_block = { KIND(8, measure_window),
                                                   .for_layer = kind_for_layer,
                                                   .read = read_heads };
