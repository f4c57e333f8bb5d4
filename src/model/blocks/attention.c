/* Attention in which several query heads may share a key head (GQA). */
#include <math.h>
#include <string.h>

#include "src/model/blocks/heads.h"
#include "src/model/products.h"
#include "src/model/settings.h"

enum { HIDDEN, QUERIES, KEYS, VALUES, MIXED, NORMED_QUERIES, NORMED_KEYS, SINK_COUNT };
enum { Q, K, V, O, Q_NORM, K_NORM, SINKS };

// clang-format off
static const struct block_part parts[] = {
    [Q] = { "q_proj", .rows = QUERIES, .cols = HIDDEN, .reads = BLOCK_INPUT, .bias = BIAS_QKV,
            .usage = { ROLE_PROJECTION, SPLIT_ROWS, .fused = "qkv_proj" } },
    [K] = { "k_proj", .rows = KEYS, .cols = HIDDEN, .reads = BLOCK_INPUT, .bias = BIAS_QKV,
            .usage = { ROLE_PROJECTION, SPLIT_KEY_HEADS, .fused = "qkv_proj" } },
    [V] = { "v_proj", .rows = VALUES, .cols = HIDDEN, .reads = BLOCK_INPUT, .bias = BIAS_QKV,
            .writes = SPACE_VALUES,
            .usage = { ROLE_PROJECTION, SPLIT_KEY_HEADS, .fused = "qkv_proj" } },
    [O] = { "o_proj", .rows = HIDDEN, .cols = MIXED, .reads = V, .writes = SPACE_STREAM,
            .bias = BIAS_OUTPUT, .usage = { ROLE_PROJECTION, .split = SPLIT_COLUMNS } },
    [Q_NORM] = { "q_norm", PART_NORM, .rows = NORMED_QUERIES },
    [K_NORM] = { "k_norm", PART_NORM, .rows = NORMED_KEYS },
    [SINKS] = { "sinks", PART_VECTOR, .rows = SINK_COUNT, .is_16_bit = true },
};
// clang-format on

static size_t read_rotary_width(const struct architecture *sizes, const struct settings *settings)
{
    static const char key[] = "partial_rotary_factor";
    json_object *config = settings->config, *rope = json_member(config, "rope_parameters");
    json_object *holder = json_member(rope, key) ? rope : config;

    if (!sizes->family->rotary_share)
        return sizes->head_width;
    if (!json_member(holder, key) && json_member(config, "rotary_dim"))
        return read_size(settings, "rotary_dim", 0, (int64_t)sizes->head_width);
    double share = read_real(settings, holder, key, sizes->family->rotary_share, 0);
    return (size_t)((double)sizes->head_width * fmin(share, 1));
}

static uint64_t read_kv_heads(const struct settings *settings, const char *key, uint64_t otherwise,
                              uint64_t heads)
{
    uint64_t kv_heads =
        read_size(settings, key, otherwise, has_error(settings->err) ? MAX_WIDTH : (int64_t)heads);

    if (heads % kv_heads && !has_error(settings->err))
        bad_setting(settings, key, "a divisor of num_attention_heads");
    return kv_heads;
}

static void read_heads(struct architecture *out, const struct settings *settings)
{
    const struct family *family = out->family;
    uint64_t usual_width =
        family->head_width ? family->head_width : MAX(out->hidden / out->heads, 1);

    out->kv_heads = read_kv_heads(settings, "num_key_value_heads", out->heads, out->heads);
    out->head_width = read_size(settings, "head_dim", usual_width, MAX_WIDTH);
    out->value_width = out->head_width;
    out->rope.width = read_rotary_width(out, settings);
    out->has_qk_norms = family->qk_norms == QK_NORMS_IF_STATED
                            ? read_flag(settings, settings->config, "use_qk_norm", false)
                            : family->qk_norms != QK_NORMS_NONE;
}

static struct block_sizes measure_with(const struct architecture *sizes, struct head_shape shape)
{
    const struct family *family = sizes->family;
    uint64_t width = shape.width, mixed = shape.heads * width, keys = shape.kv_heads * width;
    uint64_t gated = family->has_output_gate ? 2 * mixed : 0;
    struct block_sizes block = {
        .of = { [HIDDEN] = sizes->hidden,
                [QUERIES] = MAX(gated, mixed),
                [KEYS] = keys,
                [VALUES] = keys,
                [MIXED] = mixed,
                [SINK_COUNT] = family->has_sinks ? shape.heads : 0 },
        /* A value head feeds several query heads, whose channels then share their divisors. */
        .values = { width, 0, shape.heads / shape.kv_heads * width },
        .pool_width = heads_pool_width(shape) + gated,
        .scratch_rows = QUERY_TILE,
        .fixed_parts = family->has_value_norm ? 1u << V : 0,
    };

    if (sizes->has_qk_norms) {
        block.of[NORMED_QUERIES] = family->qk_norms == QK_NORMS_ACROSS_HEADS ? mixed : width;
        block.of[NORMED_KEYS] = family->qk_norms == QK_NORMS_ACROSS_HEADS ? keys : width;
    }
    return block;
}

/* `in` has each head's query, and then the logits of its gate. */
static void take_queries(void *context, size_t token)
{
    const struct row_job *job = context;

    for (size_t at = 0; at < job->out.cols; at += job->width)
        memcpy(row_of(job->out, token) + at, row_of(job->in, token) + 2 * at,
               job->width * sizeof(float));
}

static void gate_output(void *context, size_t token)
{
    const struct row_job *job = context;

    for (size_t at = 0; at < job->out.cols; at += job->width)
        multiply_by_sigmoid(row_of(job->out, token) + at,
                            row_of(job->in, token) + 2 * at + job->width, job->width);
}

static int run_with(struct pass *pass, const struct module *modules, struct head_shape shape,
                    struct matrix x, struct matrix out, struct error *err)
{
    const struct architecture *sizes = pass->architecture;
    bool is_gated = sizes->family->has_output_gate, has_values = modules[V].weight;
    struct matrix gated = pass_take(pass, x.rows, is_gated ? modules[Q].linear->rows : 0);
    struct heads heads = heads_take(pass, shape, x.rows);
    struct projection qkv[] = { { &modules[Q], is_gated ? gated : heads.q },
                                { &modules[K], heads.k },
                                { &modules[V], heads.v } };
    size_t count = has_values ? 3 : 2;

    if (project(pass, x, qkv, count, err))
        return -1;
    for (size_t i = 0; i < count; i++)
        pass_note_peak(pass, qkv[i].out);
    if (is_gated)
        pass_for_rows(pass, take_queries, (struct row_job){ heads.q, gated, .width = shape.width });
    if (sizes->family->has_value_norm)
        norm_heads(pass, heads.v, has_values ? heads.v : heads.k, shape.width);
    if (sizes->has_qk_norms &&
        (apply_norm(pass, &modules[Q_NORM], sizes->epsilon, heads.q, heads.q, err) ||
         apply_norm(pass, &modules[K_NORM], sizes->epsilon, heads.k, heads.k, err)))
        return -1;
    apply_rope(pass, heads.q, shape.width, 0);
    apply_rope(pass, heads.k, shape.width, 0);
    if (pass->observe_cache)
        pass->observe_cache(pass->observer, pass, heads.k, heads.v);
    round_cache(&pass->sublayer->cache, heads.k, heads.v, pass->team.size);
    heads.sinks = modules[SINKS].weight;
    if (heads_attend(pass, &heads, err))
        return -1;
    if (is_gated)
        pass_for_rows(pass, gate_output,
                      (struct row_job){ heads.mixed, gated, .width = shape.width });
    return project_to_stream(pass, &modules[O], heads.mixed, out, err);
}

static struct block_sizes measure(const struct architecture *sizes)
{
    return measure_with(sizes, usual_heads(sizes));
}

static int run(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err)
{
    return run_with(pass, block->modules, usual_heads(pass->architecture), x, out, err);
}

const struct block_kind attention_block = { parts,
                                            COUNT_OF(parts),
                                            .fingerprint = 0,
                                            .cached_keys = K,
                                            .cached_values = V,
                                            .read = read_heads,
                                            .measure = measure,
                                            .run = run };

/* ---- Gemma 4: the layers without a window have heads of their own ---- */

/* transformers 5 saves their sizes in per_layer_config, once for each such layer. */
static void read_two_widths(struct architecture *out, const struct settings *settings)
{
    struct lh_entry *first = json_members(json_member(settings->config, "per_layer_config"));
    struct settings of_layer = { first ? lh_entry_v(first) : NULL, settings->folder, settings->err,
                                 NULL };

    read_heads(out, settings);
    out->has_keys_as_values = read_flag(settings, settings->config, "attention_k_eq_v", false);
    if (json_member(settings->config, "per_layer_config")) {
        out->full_head_width = read_size(&of_layer, "head_dim", out->head_width, MAX_WIDTH);
        out->full_kv_heads =
            read_kv_heads(&of_layer, "num_key_value_heads", out->kv_heads, out->heads);
    } else {
        const char *key = out->has_keys_as_values ? "num_global_key_value_heads" : NULL;
        out->full_head_width = read_size(settings, "global_head_dim", 512, MAX_WIDTH);
        out->full_kv_heads = read_kv_heads(settings, key, out->kv_heads, out->heads);
    }
    out->rope.width = out->full_head_width;
}

static struct head_shape full_heads(const struct architecture *sizes)
{
    return (struct head_shape){ sizes->heads, sizes->full_kv_heads, sizes->full_head_width,
                                sizes->full_head_width };
}

static struct block_sizes measure_full(const struct architecture *sizes)
{
    struct block_sizes block = measure_with(sizes, full_heads(sizes));

    if (sizes->has_keys_as_values)
        block.of[VALUES] = 0;
    return block;
}

static int run_full(struct pass *pass, const struct block *block, struct matrix x,
                    struct matrix out, struct error *err)
{
    return run_with(pass, block->modules, full_heads(pass->architecture), x, out, err);
}

static const struct block_kind *kind_for_layer(const struct architecture *sizes, size_t layer)
{
    return is_local_layer(sizes, layer) ? &attention_block : &two_width_attention_block;
}

const struct block_kind two_width_attention_block = { parts,
                                                      COUNT_OF(parts),
                                                      .fingerprint = 3,
                                                      .cached_keys = K,
                                                      .cached_values = V,
                                                      .for_layer = kind_for_layer,
                                                      .read = read_two_widths,
                                                      .measure = measure_full,
                                                      .run = run_full };
