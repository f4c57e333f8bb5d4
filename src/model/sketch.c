#include "src/model/sketch.h"

#include "src/model/architecture.h"

struct sketch {
    struct shard_set *set;
    const struct architecture *sizes;
    const struct input_file *file;
    enum dtype dtype;
    bool has_bias[BIAS_COUNT];
};

static const char *join(const struct sketch *sketch, const char *parent, const char *child)
{
    if (!*child)
        return parent;
    return arena_printf(&sketch->set->arena, "%s.%s", parent,
                        own_name(sketch->sizes->family->renames, child));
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
    add_tensor(sketch, join(sketch, join(sketch, parent, module), "weight"), sketch->dtype, rows,
               cols);
}

static void add_part(const struct sketch *sketch, const char *parent, const struct block_part *part,
                     const struct block_sizes *sizes)
{
    const char *name = join(sketch, parent, part->name);
    uint64_t rows = sizes->of[part->rows];
    uint64_t cols = has_columns(part) ? sizes->of[part->cols] : 0;
    bool is_f32 = part->usage.role == ROLE_ROUTER && sketch->sizes->family->mixture->has_f32_router;

    if (part->type == PART_VECTOR)
        add_tensor(sketch, name, part->is_16_bit ? sketch->dtype : DTYPE_F32, rows, 0);
    else
        add_tensor(sketch, join(sketch, name, "weight"), is_f32 ? DTYPE_F32 : sketch->dtype, rows,
                   cols);
    if (sketch->has_bias[part->bias])
        add_tensor(sketch, join(sketch, name, "bias"), sketch->dtype, rows, 0);
}

static void add_block(const struct sketch *sketch, const char *name, const struct block_kind *kind)
{
    struct block_sizes sizes = kind->measure(sketch->sizes);

    for (size_t i = 0; i < kind->part_count; i++)
        if (has_part(&sizes, &kind->parts[i]))
            add_part(sketch, name, &kind->parts[i], &sizes);
}

static void add_layer(const struct sketch *sketch, const char *parent, struct layer_layout layer)
{
    for (size_t which = 0; which < SUBLAYERS_PER_LAYER; which++) {
        const struct sublayer_layout *layout = &layer.sublayers[which];
        const char *name = join(sketch, parent, layout->name);
        add_weight(sketch, parent, layout->norm_name, sketch->sizes->hidden, 0);
        add_block(sketch, name, layout->block);
        if (!layout->block->has_experts)
            continue;
        add_block(sketch, join(sketch, name, "shared_experts"), &shared_expert_block);
        for (size_t i = 0; i < sketch->sizes->routing.experts; i++)
            add_block(sketch, arena_printf(&sketch->set->arena, "%s.experts.%zu", name, i),
                      &routed_expert_block);
    }
}

static void read_biases(struct sketch *sketch, json_object *config)
{
    const struct family *family = sketch->sizes->family;

    sketch->has_bias[BIAS_QKV] = json_flag(config, "qkv_bias", family->has_qkv_biases) ||
                                 json_flag(config, "attention_bias", false);
    sketch->has_bias[BIAS_OUTPUT] = sketch->has_bias[BIAS_QKV] && !family->lacks_output_bias;
    sketch->has_bias[BIAS_MLP] = json_flag(config, "mlp_bias", false);
    sketch->has_bias[BIAS_ROUTER] = family->mixture && family->mixture->has_biases;
    sketch->has_bias[BIAS_MLP] |= sketch->has_bias[BIAS_ROUTER];
    sketch->has_bias[BIAS_ALWAYS] = true;
}

/* DeepSeek's layout, which has its own copies of the embedding and the head; or ERNIE's. */
static void add_mtp_layer(const struct sketch *sketch, size_t number)
{
    const struct architecture *sizes = sketch->sizes;
    struct arena *arena = &sketch->set->arena;
    uint64_t hidden = sizes->hidden;
    struct layer_layout layer = layer_layout_of(sizes, 0);
    bool is_sparse = sizes->family->mixture && !sizes->family->has_dense_mtp;

    layer.sublayers[MLP_SUBLAYER].block = is_sparse ? &mixture_block : &mlp_block;
    if (sizes->family->has_dense_mtp) {
        const char *index = arena_printf(arena, "%zu", number);
        add_layer(sketch, join(sketch, "model.mtp_block", index), layer);
        add_weight(sketch, "model.mtp_emb_norm", index, hidden, 0);
        add_weight(sketch, "model.mtp_hidden_norm", index, hidden, 0);
        add_weight(sketch, "model.mtp_linear_proj", index, hidden, 2 * hidden);
        return;
    }
    const char *name = arena_printf(arena, "model.layers.%zu", (size_t)sizes->depth + number);
    add_layer(sketch, name, layer);
    add_weight(sketch, name, "embed_tokens", sizes->vocabulary, hidden);
    add_weight(sketch, name, "enorm", hidden, 0);
    add_weight(sketch, name, "hnorm", hidden, 0);
    add_weight(sketch, name, "eh_proj", hidden, 2 * hidden);
    add_weight(sketch, name, "shared_head.norm", hidden, 0);
    add_weight(sketch, name, "shared_head.head", sizes->vocabulary, hidden);
}

int checkpoint_sketch(struct checkpoint *checkpoint, struct error *err)
{
    enum { MOST_MTP_LAYERS = 16 };
    struct shard_set *set = &checkpoint->shards;
    struct architecture sizes;
    struct input_file file = { .path = checkpoint->path, .fd = -1 };
    enum dtype stated = config_dtype(checkpoint->config);
    struct sketch sketch = { set, &sizes, arena_copy(&set->arena, &file, sizeof file),
                             .dtype = stated ? stated : DTYPE_BF16 };
    size_t mtp_layers = MIN(MAX(json_integer(checkpoint->config, "num_nextn_predict_layers", 0), 0),
                            MOST_MTP_LAYERS);

    if (architecture_read(&sizes, checkpoint, err))
        return -1;
    if ((sizes.depth + mtp_layers) * sizes.routing.experts * 3 > MAX_TENSORS)
        return refuse(err, "%s: calls for over the limit of %d tensors", checkpoint->path,
                      MAX_TENSORS);
    read_biases(&sketch, checkpoint->config);
    add_weight(&sketch, "model", "embed_tokens", sizes.vocabulary, sizes.hidden);
    for (size_t i = 0; i < sizes.depth; i++)
        add_layer(&sketch, arena_printf(&set->arena, "model.layers.%zu", i),
                  layer_layout_of(&sizes, i));
    for (size_t i = 0; i < mtp_layers; i++)
        add_mtp_layer(&sketch, i);
    add_weight(&sketch, "model", "norm", sizes.hidden, 0);
    if (!sizes.is_tied)
        add_tensor(&sketch, "lm_head.weight", sketch.dtype, sizes.vocabulary, sizes.hidden);
    for (size_t i = 0; i < set->tensors.count; i++)
        table_add(&set->by_name, set->tensors.items[i].name, &set->tensors.items[i]);
    return checkpoint_assemble(checkpoint, err);
}
