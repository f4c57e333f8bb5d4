#include "src/model/sketch.h"

#include "src/model/architecture.h"

struct sketch {
    struct shard_set *set;
    const struct architecture *sizes;
    const struct input_file *file;
    enum dtype dtype;
    bool has_mlp_biases;
};

static const char *join(const struct sketch *sketch, const char *parent, const char *child)
{
    return arena_printf(&sketch->set->arena, "%s.%s", parent, child);
}

/* A vector has no `cols`. */
static void add_tensor(const struct sketch *sketch, const char *name, enum dtype dtype,
                       uint64_t rows, uint64_t cols)
{
    struct shape shape = shape_make(&sketch->set->arena, cols ? 2 : 1, (uint64_t[]){ rows, cols });

    array_push(&sketch->set->tensors,
               (struct stored_tensor){ name, dtype, shape, 0,
                                       shape_elements(shape) * dtype_bytes(dtype), sketch->file });
}

static void add_weight(const struct sketch *sketch, const char *parent, const char *module,
                       uint64_t rows, uint64_t cols)
{
    add_tensor(sketch, arena_printf(&sketch->set->arena, "%s.%s.weight", parent, module),
               sketch->dtype, rows, cols);
}

static void add_linear(const struct sketch *sketch, const char *parent, const char *module,
                       uint64_t rows, uint64_t cols, bool has_bias)
{
    add_weight(sketch, parent, module, rows, cols);
    if (has_bias)
        add_tensor(sketch, join(sketch, join(sketch, parent, module), "bias"), sketch->dtype, rows,
                   0);
}

static void add_plain_attention(const struct sketch *sketch, const char *name)
{
    const struct architecture *sizes = sketch->sizes;
    static const char *const modules[] = { "q_proj", "k_proj", "v_proj" };

    for (size_t i = 0; i < COUNT_OF(modules); i++) {
        uint64_t rows = (i ? sizes->kv_heads : sizes->heads) * sizes->head_width;
        add_linear(sketch, name, modules[i], rows, sizes->hidden, sizes->has_qkv_biases);
    }
    if (sizes->has_head_norms) {
        add_weight(sketch, name, "q_norm", sizes->head_width, 0);
        add_weight(sketch, name, "k_norm", sizes->head_width, 0);
    }
}

static void add_latent_attention(const struct sketch *sketch, const char *name)
{
    const struct architecture *sizes = sketch->sizes;
    uint64_t queries = sizes->heads * sizes->head_width,
             plain = sizes->head_width - sizes->rope.width;

    if (sizes->q_rank) {
        add_weight(sketch, name, "q_a_proj", sizes->q_rank, sizes->hidden);
        add_weight(sketch, name, "q_a_layernorm", sizes->q_rank, 0);
        add_weight(sketch, name, "q_b_proj", queries, sizes->q_rank);
    } else {
        add_weight(sketch, name, "q_proj", queries, sizes->hidden);
    }
    add_weight(sketch, name, "kv_a_proj_with_mqa", sizes->kv_rank + sizes->rope.width,
               sizes->hidden);
    add_weight(sketch, name, "kv_a_layernorm", sizes->kv_rank, 0);
    add_weight(sketch, name, "kv_b_proj", sizes->heads * (plain + sizes->value_width),
               sizes->kv_rank);
}

static void add_mlp(const struct sketch *sketch, const char *name, uint64_t width)
{
    add_linear(sketch, name, "gate_proj", width, sketch->sizes->hidden, sketch->has_mlp_biases);
    add_linear(sketch, name, "up_proj", width, sketch->sizes->hidden, sketch->has_mlp_biases);
    add_linear(sketch, name, "down_proj", sketch->sizes->hidden, width, sketch->has_mlp_biases);
}

static void add_experts(const struct sketch *sketch, const char *name)
{
    const struct architecture *sizes = sketch->sizes;
    size_t experts = sizes->routing.experts;

    add_tensor(sketch, join(sketch, name, "gate.weight"),
               sizes->has_f32_router ? DTYPE_F32 : sketch->dtype, experts, sizes->hidden);
    if (sizes->has_router_bias)
        add_tensor(sketch, join(sketch, name, "gate.e_score_correction_bias"), DTYPE_F32, experts,
                   0);
    if (sizes->shared_width)
        add_mlp(sketch, join(sketch, name, "shared_experts"), sizes->shared_width);
    for (size_t i = 0; i < experts; i++)
        add_mlp(sketch, arena_printf(&sketch->set->arena, "%s.experts.%zu", name, i),
                sizes->expert_width);
}

static void add_layer(const struct sketch *sketch, const char *name, bool is_sparse)
{
    const struct architecture *sizes = sketch->sizes;
    const char *attention = join(sketch, name, "self_attn");

    add_weight(sketch, name, "input_layernorm", sizes->hidden, 0);
    (sizes->kv_rank ? add_latent_attention : add_plain_attention)(sketch, attention);
    add_linear(sketch, attention, "o_proj", sizes->hidden, sizes->heads * sizes->value_width,
               sizes->has_output_bias);
    add_weight(sketch, name, "post_attention_layernorm", sizes->hidden, 0);
    if (is_sparse)
        add_experts(sketch, join(sketch, name, "mlp"));
    else
        add_mlp(sketch, join(sketch, name, "mlp"), sizes->intermediate);
}

/* DeepSeek's layout, which has its own copies of the embedding and the head; or ERNIE's. */
static void add_predictor(const struct sketch *sketch, size_t number)
{
    const struct architecture *sizes = sketch->sizes;
    struct arena *arena = &sketch->set->arena;
    uint64_t hidden = sizes->hidden;

    if (sizes->has_dense_predictor) {
        const char *index = arena_printf(arena, "%zu", number);
        add_layer(sketch, join(sketch, "model.mtp_block", index), false);
        add_weight(sketch, "model.mtp_emb_norm", index, hidden, 0);
        add_weight(sketch, "model.mtp_hidden_norm", index, hidden, 0);
        add_weight(sketch, "model.mtp_linear_proj", index, hidden, 2 * hidden);
        return;
    }
    const char *name = arena_printf(arena, "model.layers.%zu", (size_t)sizes->depth + number);
    add_layer(sketch, name, sizes->routing.experts);
    add_weight(sketch, name, "embed_tokens", sizes->vocabulary, hidden);
    add_weight(sketch, name, "enorm", hidden, 0);
    add_weight(sketch, name, "hnorm", hidden, 0);
    add_weight(sketch, name, "eh_proj", hidden, 2 * hidden);
    add_weight(sketch, name, "shared_head.norm", hidden, 0);
    add_weight(sketch, name, "shared_head.head", sizes->vocabulary, hidden);
}

int checkpoint_sketch(struct checkpoint *checkpoint, struct error *err)
{
    enum { MOST_PREDICTORS = 16 };
    struct shard_set *set = &checkpoint->shards;
    struct architecture sizes;
    struct input_file file = { .path = checkpoint->path, .fd = -1 };
    enum dtype stated = config_dtype(checkpoint->config);
    struct sketch sketch = { set, &sizes, arena_copy(&set->arena, &file, sizeof file),
                             .dtype = stated ? stated : DTYPE_BF16,
                             .has_mlp_biases = json_flag(checkpoint->config, "mlp_bias", false) };
    size_t predictors = MIN(MAX(json_integer(checkpoint->config, "num_nextn_predict_layers", 0), 0),
                            MOST_PREDICTORS);

    if (architecture_read(&sizes, checkpoint, err))
        return -1;
    if ((sizes.depth + predictors) * sizes.routing.experts * 3 > MAX_TENSORS)
        return refuse(err, "%s: calls for over the limit of %d tensors", checkpoint->path,
                      MAX_TENSORS);
    add_weight(&sketch, "model", "embed_tokens", sizes.vocabulary, sizes.hidden);
    for (size_t i = 0; i < sizes.depth; i++)
        add_layer(&sketch, arena_printf(&set->arena, "model.layers.%zu", i),
                  is_sparse_layer(&sizes, i));
    for (size_t i = 0; i < predictors; i++)
        add_predictor(&sketch, i);
    add_weight(&sketch, "model", "norm", sizes.hidden, 0);
    if (!sizes.is_tied)
        add_tensor(&sketch, "lm_head.weight", sketch.dtype, sizes.vocabulary, sizes.hidden);
    for (size_t i = 0; i < set->tensors.count; i++)
        table_add(&set->by_name, set->tensors.items[i].name, &set->tensors.items[i]);
    return checkpoint_assemble(checkpoint, err);
}
