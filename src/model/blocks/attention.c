/* Attention in which several query heads may share a key head (GQA). */
#include <math.h>

#include "src/model/blocks/heads.h"
#include "src/model/products.h"
#include "src/model/settings.h"

enum { HIDDEN, QUERIES, KEYS, NORMED_HEAD };
enum { Q, K, V, O, Q_NORM, K_NORM };

// clang-format off
static const struct block_part parts[] = {
    [Q] = { "q_proj", .rows = QUERIES, .cols = HIDDEN, .reads = BLOCK_INPUT, .bias = BIAS_QKV,
            .usage = { ROLE_PROJECTION, SPLIT_ROWS, .fused = "qkv_proj" } },
    [K] = { "k_proj", .rows = KEYS, .cols = HIDDEN, .reads = BLOCK_INPUT, .bias = BIAS_QKV,
            .usage = { ROLE_PROJECTION, SPLIT_KEY_HEADS, .fused = "qkv_proj" } },
    [V] = { "v_proj", .rows = KEYS, .cols = HIDDEN, .reads = BLOCK_INPUT, .writes = SPACE_VALUES,
            .bias = BIAS_QKV, .usage = { ROLE_PROJECTION, SPLIT_KEY_HEADS, .fused = "qkv_proj" } },
    [O] = { "o_proj", .rows = HIDDEN, .cols = QUERIES, .reads = V, .writes = SPACE_STREAM,
            .bias = BIAS_OUTPUT, .usage = { ROLE_PROJECTION, .split = SPLIT_COLUMNS } },
    [Q_NORM] = { "q_norm", PART_NORM, .rows = NORMED_HEAD },
    [K_NORM] = { "k_norm", PART_NORM, .rows = NORMED_HEAD },
};
// clang-format on

static void read_heads(struct architecture *out, const struct settings *settings)
{
    const struct family *family = out->family;
    json_object *config = settings->config, *rope = json_member(config, "rope_parameters");
    uint64_t usual_width =
        family->head_width ? family->head_width : MAX(out->hidden / out->heads, 1);

    out->kv_heads = read_size(settings, "num_key_value_heads", out->heads,
                              has_error(settings->err) ? MAX_WIDTH : (int64_t)out->heads);
    out->head_width = read_size(settings, "head_dim", usual_width, MAX_WIDTH);
    out->value_width = out->head_width;
    out->rope.width = out->head_width;
    if (family->rotary_share) {
        double share =
            read_real(settings, json_member(rope, "partial_rotary_factor") ? rope : config,
                      "partial_rotary_factor", family->rotary_share, 0);
        out->rope.width = (size_t)((double)out->head_width * fmin(share, 1));
    }
    out->has_head_norms =
        family->has_head_norms ||
        (family->may_have_head_norms && read_flag(settings, config, "use_qk_norm", false));
    if (out->heads % out->kv_heads && !has_error(settings->err))
        bad_setting(settings, "num_key_value_heads", "a divisor of num_attention_heads");
}

static struct block_sizes measure(const struct architecture *sizes)
{
    uint64_t width = sizes->head_width;

    return (struct block_sizes){
        .of = { [HIDDEN] = sizes->hidden,
                [QUERIES] = sizes->heads * width,
                [KEYS] = sizes->kv_heads * width,
                [NORMED_HEAD] = sizes->has_head_norms ? width : 0 },
        /* A value head feeds several query heads, whose channels then share their divisors. */
        .values = { width, 0, sizes->heads / sizes->kv_heads * width },
        .pool_width = heads_pool_width(sizes),
        .scratch_rows = QUERY_TILE,
    };
}

static int run(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err)
{
    const struct architecture *sizes = pass->architecture;
    const struct module *modules = block->modules;
    struct heads heads = heads_take(pass, x.rows);
    struct projection qkv[] = { { &modules[Q], heads.q },
                                { &modules[K], heads.k },
                                { &modules[V], heads.v } };

    if (project(pass, x, qkv, COUNT_OF(qkv), err))
        return -1;
    for (size_t i = 0; i < COUNT_OF(qkv); i++)
        pass_note_peak(pass, qkv[i].out);
    if (sizes->has_head_norms &&
        (apply_norm(pass, &modules[Q_NORM], sizes->epsilon, heads.q, heads.q, err) ||
         apply_norm(pass, &modules[K_NORM], sizes->epsilon, heads.k, heads.k, err)))
        return -1;
    apply_rope(pass, heads.q, sizes->head_width, 0);
    apply_rope(pass, heads.k, sizes->head_width, 0);
    if (heads_attend(pass, &heads, err))
        return -1;
    return project_to_stream(pass, &modules[O], heads.mixed, out, err);
}

const struct block_kind attention_block = {
    parts, COUNT_OF(parts), .fingerprint = 0, .read = read_heads, .measure = measure, .run = run
};
