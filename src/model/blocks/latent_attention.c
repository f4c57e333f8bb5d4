/* Multi-head latent attention, or MLA (DeepSeek-V2, arXiv:2405.04434). Keys and values are expanded
 * from one narrow latent, and queries may be from another. A head is [plain channels, rotary ones],
 * and all heads share the rotary channels of their keys.
 *
 * DeepSeek-V3.2 adds an indexer, which picks the keys that a query attends to. In a short sample it
 * picks them all, so it is never run; but it reads the same inputs, and is rescaled with them. */
#include <string.h>

#include "src/model/blocks/heads.h"
#include "src/model/products.h"
#include "src/model/settings.h"

/* Of the latents' norms, whatever the config says. */
#define LATENT_EPSILON 1e-6

enum { HIDDEN, Q_RANK, QUERIES, DIRECT_QUERIES, KV_RANK, KV_AND_ROTARY, EXPANDED, MIXED };
enum { INDEX_QUERIES = MIXED + 1, INDEX_WIDTH, INDEX_HEADS, POOL, POOL_GATES };
enum { Q_A, Q_NORM, Q_B, Q, KV_A, KV_NORM, KV_B, O, INDEX_Q, INDEX_K, INDEX_NORM, INDEX_WEIGHTS };
enum { POOL_BIAS = INDEX_WEIGHTS + 1, POOL_GATE };

// clang-format off
static const struct block_part parts[] = {
    [Q_A] =     { "q_a_proj", .rows = Q_RANK, .cols = HIDDEN, .reads = BLOCK_INPUT,
                  .writes = SPACE_QUERY_LATENT,
                  .usage = { ROLE_PROJECTION, SPLIT_NONE, .fused = "fused_qkv_a_proj" } },
    [Q_NORM] =  { "q_a_layernorm", PART_NORM, .rows = Q_RANK, .writes = SPACE_QUERY_LATENT },
    [Q_B] =     { "q_b_proj", .rows = QUERIES, .cols = Q_RANK, .reads = Q_NORM,
                  .usage = { ROLE_PROJECTION, .split = SPLIT_ROWS } },
    [Q] =       { "q_proj", .rows = DIRECT_QUERIES, .cols = HIDDEN, .reads = BLOCK_INPUT,
                  .usage = { ROLE_PROJECTION, SPLIT_ROWS, .fused = "qkv_proj" } },
    [KV_A] =    { "kv_a_proj_with_mqa", .rows = KV_AND_ROTARY, .cols = HIDDEN, .reads = BLOCK_INPUT,
                  .usage = { ROLE_PROJECTION, SPLIT_NONE, .fused = "fused_qkv_a_proj" } },
    [KV_NORM] = { "kv_a_layernorm", PART_NORM, .rows = KV_RANK },
    [KV_B] =    { "kv_b_proj", .rows = EXPANDED, .cols = KV_RANK, .reads = FLOAT_INPUT,
                  .writes = SPACE_VALUES, .usage = { ROLE_READ_AS_FLOAT, .split = SPLIT_ROWS } },
    [O] =       { "o_proj", .rows = HIDDEN, .cols = MIXED, .reads = KV_B, .writes = SPACE_STREAM,
                  .bias = BIAS_OUTPUT, .usage = { ROLE_PROJECTION, .split = SPLIT_COLUMNS } },

    [INDEX_Q] =       { "indexer.wq_b", .rows = INDEX_QUERIES, .cols = Q_RANK, .reads = Q_NORM },
    [INDEX_K] =       { "indexer.wk", .rows = INDEX_WIDTH, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [INDEX_NORM] =    { "indexer.k_norm", PART_NORM, .rows = INDEX_WIDTH, .bias = BIAS_ALWAYS },
    [INDEX_WEIGHTS] = { "indexer.weights_proj", .rows = INDEX_HEADS, .cols = HIDDEN,
                        .reads = BLOCK_INPUT },
    [POOL_BIAS] =     { "indexer.index_kpool_compress_ape", PART_MATRIX, .rows = POOL,
                        .cols = INDEX_WIDTH },
    [POOL_GATE] =     { "indexer.index_kpool_compress_gate", PART_MATRIX, .rows = POOL_GATES,
                        .cols = HIDDEN },
};
// clang-format on

static void read_heads(struct architecture *out, const struct settings *settings)
{
    out->kv_heads = out->heads;
    out->kv_rank = read_size(settings, "kv_lora_rank", 0, MAX_WIDTH);
    if (json_member(settings->config, "q_lora_rank"))
        out->q_rank = read_size(settings, "q_lora_rank", 0, MAX_WIDTH);
    if (!out->family->lacks_rope)
        out->rope.width = read_size(settings, "qk_rope_head_dim", 0, MAX_WIDTH);
    out->head_width = read_size(settings, "qk_nope_head_dim", 0, MAX_WIDTH) + out->rope.width;
    out->value_width = read_size(settings, "v_head_dim", 0, MAX_WIDTH);
}

static struct block_sizes measure(const struct architecture *sizes)
{
    uint64_t plain = sizes->head_width - sizes->rope.width, value = sizes->value_width;
    uint64_t queries = sizes->heads * sizes->head_width, expanded = sizes->heads * (plain + value);

    return (struct block_sizes){
        .of = { [HIDDEN] = sizes->hidden,
                [Q_RANK] = sizes->q_rank,
                [QUERIES] = queries,
                [DIRECT_QUERIES] = sizes->q_rank ? 0 : queries,
                [KV_RANK] = sizes->kv_rank,
                [KV_AND_ROTARY] = sizes->kv_rank + sizes->rope.width,
                [EXPANDED] = expanded,
                [MIXED] = sizes->heads * value },
        .values = { plain + value, plain, value },
        /* Each latent once more, for its packed copy in a product. */
        .pool_width = heads_pool_width(usual_heads(sizes)) + 3 * sizes->q_rank +
                      2 * sizes->kv_rank + sizes->rope.width + expanded,
        .scratch_rows = QUERY_TILE,
    };
}

struct splitting {
    const struct heads *heads;
    struct matrix expanded; /* for each head: the plain channels of its key, and then its value */
    struct matrix rotary;
};

static void split_token(void *context, size_t token)
{
    const struct splitting *job = context;
    struct head_shape shape = job->heads->shape;
    size_t plain = shape.width - job->rotary.cols, value = shape.value_width;

    for (size_t head = 0; head < shape.heads; head++) {
        const float *from = row_of(job->expanded, token) + head * (plain + value);
        float *key = row_of(job->heads->k, token) + head * shape.width;
        memcpy(key, from, plain * sizeof *from);
        memcpy(key + plain, row_of(job->rotary, token), job->rotary.cols * sizeof *from);
        memcpy(row_of(job->heads->v, token) + head * value, from + plain, value * sizeof *from);
    }
}

/* `kv` is [tokens, kv_rank + rotary channels]. */
static int make_keys_and_values(struct pass *pass, const struct module *modules, struct matrix kv,
                                const struct heads *heads, struct error *err)
{
    const struct architecture *sizes = pass->architecture;
    struct matrix latent = cols_of(kv, 0, sizes->kv_rank);
    struct matrix rotary = cols_of(kv, sizes->kv_rank, sizes->rope.width);
    struct matrix expanded = pass_take(pass, kv.rows, modules[KV_B].linear->rows);

    if (apply_norm(pass, &modules[KV_NORM], LATENT_EPSILON, latent, latent, err) ||
        project_one(pass, &modules[KV_B], latent, expanded, err))
        return -1;
    pass_note_peak(pass, expanded);
    apply_rope(pass, rotary, rotary.cols, 0);
    parallel_for_rows(pass->team.size, kv.rows, split_token,
                      &(struct splitting){ heads, expanded, rotary });
    return 0;
}

static int run(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err)
{
    const struct architecture *sizes = pass->architecture;
    const struct module *modules = block->modules;
    struct matrix q_latent = pass_take(pass, x.rows, sizes->q_rank);
    struct matrix q_normed = pass_take(pass, x.rows, sizes->q_rank);
    struct heads heads = heads_take(pass, usual_heads(sizes), x.rows);
    struct matrix kv = pass_take(pass, x.rows, sizes->kv_rank + sizes->rope.width);
    struct projection first[] = { { &modules[Q], heads.q }, { &modules[KV_A], kv } };

    if (sizes->q_rank)
        first[0] = (struct projection){ &modules[Q_A], q_latent };
    if (project(pass, x, first, COUNT_OF(first), err) ||
        make_keys_and_values(pass, modules, kv, &heads, err))
        return -1;
    if (sizes->q_rank &&
        (apply_norm(pass, &modules[Q_NORM], LATENT_EPSILON, q_latent, q_normed, err) ||
         project_one(pass, &modules[Q_B], q_normed, heads.q, err)))
        return -1;
    pass_note_peak(pass, heads.q);
    apply_rope(pass, heads.q, sizes->head_width, sizes->head_width - sizes->rope.width);
    if (heads_attend(pass, &heads, err))
        return -1;
    return project_to_stream(pass, &modules[O], heads.mixed, out, err);
}

const struct block_kind latent_attention_block = {
    parts, COUNT_OF(parts), .fingerprint = 0, .read = read_heads, .measure = measure, .run = run
};

/* ---- With an indexer ---- */

static void read_indexer(struct architecture *out, const struct settings *settings)
{
    read_heads(out, settings);
    out->indexer = (struct indexer){
        .heads = read_size(settings, "index_n_heads", 0, MAX_WIDTH),
        .width = read_size(settings, "index_head_dim", 0, MAX_WIDTH),
        .reach = read_size(settings, "index_topk", 0, INT32_MAX),
        .types = json_member(settings->config,
                             first_key(settings, LIST("indexer_types", "index_topk_pattern"))),
        .period = read_size(settings, "index_topk_freq", 1, MAX_DEPTH),
        .offset = read_integer(settings, "index_skip_topk_offset", 2),
    };
}

/* A list has "full" or "shared" for each layer, and a string F or S. An MTP layer has its own. */
static bool has_indexer(const struct architecture *sizes, size_t layer)
{
    const struct indexer *indexer = &sizes->indexer;
    const char *pattern = json_text(indexer->types);

    if (layer >= sizes->depth)
        return true;
    if (layer < json_length(indexer->types))
        return !text_is(json_text(json_object_array_get_idx(indexer->types, layer)), "shared");
    if (pattern && layer < strnlen(pattern, MAX_DEPTH))
        return pattern[layer] != 'S';
    return layer < indexer->offset || (layer + 1 - indexer->offset) % indexer->period == 0;
}

static const struct block_kind *kind_for_layer(const struct architecture *sizes, size_t layer)
{
    return has_indexer(sizes, layer) ? &indexed_attention_block : &latent_attention_block;
}

static struct block_sizes measure_indexed(const struct architecture *sizes)
{
    struct block_sizes block = measure(sizes);

    block.of[INDEX_QUERIES] = sizes->indexer.heads * sizes->indexer.width;
    block.of[INDEX_WIDTH] = sizes->indexer.width;
    block.of[INDEX_HEADS] = sizes->indexer.heads;
    block.of[POOL] = sizes->indexer.pool;
    block.of[POOL_GATES] = sizes->indexer.pool ? sizes->indexer.width : 0;
    return block;
}

const struct block_kind indexed_attention_block = { parts,
                                                    COUNT_OF(parts),
                                                    .fingerprint = 4,
                                                    .for_layer = kind_for_layer,
                                                    .read = read_indexer,
                                                    .measure = measure_indexed,
                                                    .run = run };
