#include "src/model/sketch.h"

#include <string.h>

#include "src/model/architecture.h"
#include "src/model/expert_layouts.h"
#include "src/model/mtp.h"
#include "src/model/towers.h"

enum { MOST_MTP_LAYERS = 16 };

struct sketch {
    struct shard_set *set;
    struct arena *arena;
    const struct architecture *sizes;
    const struct release *release;
    const struct expert_layout *stacks; /* NULL if each expert has its own tensors */
    const char *prefix;                 /* of the text model's names */
    bool has_bias[BIAS_COUNT];
};

static const char *join(const struct sketch *sketch, const char *parent, const char *child)
{
    return own_path(sketch->sizes->family->renames, parent, child, sketch->arena);
}

/* Its dtype is the model's, unless the caller sets another. */
static struct stored_tensor *add_tensor(const struct sketch *sketch, const char *name,
                                        struct shape shape)
{
    array_push(&sketch->set->tensors, (struct stored_tensor){ name, .shape = shape });
    return &sketch->set->tensors.items[sketch->set->tensors.count - 1];
}

static void add_norm(const struct sketch *sketch, const char *parent, const char *name)
{
    if (name)
        add_tensor(sketch, join(sketch, join(sketch, parent, name), "weight"),
                   SHAPE(sketch->arena, sketch->sizes->hidden));
}

static void add_linear(const struct sketch *sketch, const char *module, uint64_t rows,
                       uint64_t cols)
{
    add_tensor(sketch, join(sketch, module, "weight"), SHAPE(sketch->arena, rows, cols));
}

static void add_vocabulary_table(const struct sketch *sketch, const char *module)
{
    add_linear(sketch, module, sketch->sizes->vocabulary, sketch->sizes->hidden);
}

/* ---- A layer ---- */

static void add_part(const struct sketch *sketch, const char *parent, const struct block_part *part,
                     const struct block_sizes *sizes)
{
    const char *name = join(sketch, parent, part->name);
    uint64_t rows = sizes->of[part->rows], cols = sizes->of[part->cols];
    struct arena *arena = sketch->arena;

    if (part->type == PART_LINEAR)
        add_linear(sketch, name, rows, cols);
    else if (part->type == PART_CONVOLUTION)
        add_tensor(sketch, join(sketch, name, "weight"), SHAPE(arena, rows, 1, cols));
    else if (has_columns(part))
        add_tensor(sketch, name, SHAPE(arena, rows, cols))->dtype =
            part->type == PART_INDICES ? DTYPE_I64 : DTYPE_NONE;
    else if (part->type == PART_NORM)
        add_tensor(sketch, join(sketch, name, "weight"), SHAPE(arena, rows));
    else
        add_tensor(sketch, name, SHAPE(arena, rows))->dtype =
            part->is_16_bit ? DTYPE_NONE : DTYPE_F32;
    if (sketch->has_bias[part->bias])
        add_tensor(sketch, join(sketch, name, "bias"), SHAPE(arena, rows));
}

static void add_block(const struct sketch *sketch, const char *name, const struct block_kind *kind)
{
    struct block_sizes sizes = kind->measure(sketch->sizes);

    for (size_t i = 0; i < kind->part_count; i++)
        if (has_part(&sizes, &kind->parts[i]))
            add_part(sketch, name, &kind->parts[i], &sizes);
}

static void add_stack(const struct sketch *sketch, const char *mixture, enum expert_part part,
                      uint64_t rows, uint64_t cols)
{
    struct arena *arena = sketch->arena;
    const char *name = arena_printf(arena, "%s%s", mixture, sketch->stacks->stacks[part]);
    uint64_t experts = sketch->sizes->routing.experts;

    add_tensor(sketch, name,
               sketch->stacks->is_transposed ? SHAPE(arena, experts, cols, rows)
                                             : SHAPE(arena, experts, rows, cols));
    if (sketch->stacks->has_biases)
        add_tensor(sketch, arena_printf(arena, "%s_bias", name), SHAPE(arena, experts, rows));
}

static void add_experts(const struct sketch *sketch, const char *layer, const char *mixture)
{
    const char *parent = sketch->sizes->family->mixture->has_shared_in_layer ? layer : mixture;
    uint64_t hidden = sketch->sizes->hidden, width = sketch->sizes->expert_width;

    add_block(sketch, join(sketch, parent, "shared_experts"), &shared_expert_block);
    if (!sketch->stacks) {
        for (size_t i = 0; i < sketch->sizes->routing.experts; i++)
            add_block(sketch, arena_printf(sketch->arena, "%s.experts.%zu", mixture, i),
                      &routed_expert_block);
        return;
    }
    bool is_fused = fuses_gate_and_up(sketch->stacks);
    add_stack(sketch, mixture, STACK_GATE, is_fused ? 2 * width : width, hidden);
    if (!is_fused)
        add_stack(sketch, mixture, STACK_UP, width, hidden);
    add_stack(sketch, mixture, STACK_DOWN, hidden, width);
}

static void add_layer(const struct sketch *sketch, const char *parent, struct layer_layout layer)
{
    for (size_t which = 0; which < SUBLAYERS_PER_LAYER; which++) {
        const struct sublayer_layout *layout = &layer.sublayers[which];
        const char *name = join(sketch, parent, layout->name);
        add_norm(sketch, parent, layout->norm_name);
        add_norm(sketch, parent, layout->output_norm_name);
        add_norm(sketch, parent, layout->routed_norm_name);
        if (layout->scalar_name)
            add_tensor(sketch, join(sketch, parent, layout->scalar_name), SHAPE(sketch->arena, 1));
        if (layout->connection)
            add_block(sketch, parent, layout->connection);
        add_block(sketch, name, layout->block);
        if (layout->block->has_experts)
            add_experts(sketch, parent, name);
    }
}

static const char *layer_name(const struct sketch *sketch, size_t number)
{
    return arena_printf(sketch->arena, "%slayers.%zu", sketch->prefix, number);
}

/* ---- MTP layers ---- */

static const char *name_in_mtp(const struct sketch *sketch, const char *pattern, size_t index)
{
    if (index && pattern && !strchr(pattern, '#'))
        return NULL; /* the first layer has brought it */
    return mtp_name(&mtp_names[sketch->release->mtp], pattern, sketch->prefix, sketch->sizes->depth,
                    index, sketch->arena);
}

/* It has one residual stream, and its experts are separate even where the model's are stacked. */
static void add_mtp_layer(const struct sketch *sketch, size_t index)
{
    const struct mtp_names *names = &mtp_names[sketch->release->mtp];
    const char *joiner = name_in_mtp(sketch, names->joiner, index);
    struct layer_layout layer = layer_layout_of(sketch->sizes, sketch->sizes->depth + index);
    struct sketch unstacked = *sketch;

    unstacked.stacks = NULL;
    for (size_t which = 0; which < SUBLAYERS_PER_LAYER; which++)
        layer.sublayers[which].connection = NULL;
    add_layer(&unstacked, name_in_mtp(sketch, names->layer, index), layer);
    add_norm(sketch, "", name_in_mtp(sketch, names->embedding_norm, index));
    add_norm(sketch, "", name_in_mtp(sketch, names->hidden_norm, index));
    add_norm(sketch, "", name_in_mtp(sketch, names->final_norm, index));
    if (joiner)
        add_linear(sketch, joiner, sketch->sizes->hidden, 2 * sketch->sizes->hidden);
    if (names->embedding)
        add_vocabulary_table(sketch, name_in_mtp(sketch, names->embedding, index));
    if (names->head)
        add_vocabulary_table(sketch, name_in_mtp(sketch, names->head, index));
}

static void add_deepseek_v4_mtp(const struct sketch *sketch, size_t number)
{
    const char *name = arena_printf(sketch->arena, "mtp.%zu", number);
    uint64_t hidden = sketch->sizes->hidden;

    add_layer(sketch, name, layer_layout_of(sketch->sizes, sketch->sizes->depth + number));
    add_norm(sketch, name, "enorm");
    add_norm(sketch, name, "hnorm");
    add_linear(sketch, join(sketch, name, "e_proj"), hidden, hidden);
    add_linear(sketch, join(sketch, name, "h_proj"), hidden, hidden);
    add_block(sketch, name, &head_connection);
    add_norm(sketch, name, "norm");
}

static size_t read_mtp_count(const struct settings *settings)
{
    const char *key =
        first_key(settings, LIST("num_nextn_predict_layers", "mtp_num_hidden_layers"));
    int64_t count = read_integer(settings, key, 0);

    return MIN(MAX(count, 0), MOST_MTP_LAYERS);
}

/* ---- The model ---- */

static void read_biases(struct sketch *sketch, json_object *config)
{
    const struct family *family = sketch->sizes->family;

    sketch->has_bias[BIAS_QKV] = json_flag(config, "qkv_bias", family->has_qkv_biases) ||
                                 json_flag(config, "attention_bias", false);
    sketch->has_bias[BIAS_OUTPUT] = sketch->has_bias[BIAS_QKV] && !family->lacks_output_bias;
    sketch->has_bias[BIAS_ROUTER] = family->mixture && family->mixture->has_biases;
    sketch->has_bias[BIAS_MLP] =
        sketch->has_bias[BIAS_ROUTER] || json_flag(config, "mlp_bias", false);
    sketch->has_bias[BIAS_ALWAYS] = true;
}

/* An embedding model's config may name the causal class; sentence-transformers' list of modules
 * then tells. */
static bool is_headless(const struct checkpoint *checkpoint, struct arena *arena)
{
    return config_is_class(checkpoint->config, LIST("*Model")) ||
           path_exists(arena_printf(arena, "%s/modules.json", checkpoint->folder));
}

static void add_head(const struct sketch *sketch, json_object *config)
{
    json_object *labels = json_member(config, "id2label");

    if (config_is_class(config, LIST("*Classification")))
        add_linear(sketch, "score", json_members(labels) ? json_object_object_length(labels) : 2,
                   sketch->sizes->hidden);
    else if (sketch->sizes->family->has_bare_names || (*sketch->prefix && !sketch->sizes->is_tied))
        add_vocabulary_table(sketch, head_name_for(sketch->sizes->family, sketch->prefix));
}

static void add_text_model(const struct sketch *sketch, json_object *config, size_t mtp_layers)
{
    const struct architecture *sizes = sketch->sizes;

    add_vocabulary_table(sketch, embedding_name_for(sizes->family, sketch->prefix, sketch->arena));
    if (sizes->hyper.streams && !sizes->family->lacks_head_connection)
        add_block(sketch, "", &head_connection);
    for (size_t i = 0; i < sizes->depth; i++)
        add_layer(sketch, layer_name(sketch, i), layer_layout_of(sizes, i));
    for (size_t i = 0; i < mtp_layers; i++) {
        if (sketch->release->mtp == MTP_DEEPSEEK_V4)
            add_deepseek_v4_mtp(sketch, i);
        else
            add_mtp_layer(sketch, i);
    }
    add_tensor(sketch, arena_printf(sketch->arena, "%snorm.weight", sketch->prefix),
               SHAPE(sketch->arena, sizes->hidden));
    add_head(sketch, config);
}

/* Gives each tensor its dtype, its size and a file that stands for the config. */
static void finish_tensors(const struct sketch *sketch, const struct checkpoint *checkpoint)
{
    struct input_file config = { .path = checkpoint->path, .fd = -1 };
    const struct input_file *file = arena_copy(sketch->arena, &config, sizeof config);
    const char *const *in_f32 = sketch->release->f32_tensors;
    enum dtype stated = config_dtype(checkpoint->config);

    for (size_t i = 0; i < sketch->set->tensors.count; i++) {
        struct stored_tensor *tensor = &sketch->set->tensors.items[i];
        if (in_f32 && matches_any(tensor->name, in_f32))
            tensor->dtype = DTYPE_F32;
        if (!tensor->dtype)
            tensor->dtype = stated ? stated : DTYPE_BF16;
        tensor->size = shape_elements(tensor->shape) * dtype_bytes(tensor->dtype);
        tensor->file = file;
        table_add(&sketch->set->by_name, tensor->name, tensor);
    }
}

int checkpoint_sketch(struct checkpoint *checkpoint, struct error *err)
{
    const struct multimodal *multimodal = multimodal_of(checkpoint->config);
    struct settings text = settings_of(checkpoint, err);
    struct architecture sizes;
    struct sketch sketch = { &checkpoint->shards, &checkpoint->shards.arena, .sizes = &sizes };

    if (architecture_read_shapes(&sizes, checkpoint, err))
        return -1;
    check_variant(sizes.family, &text);
    size_t mtp_layers = read_mtp_count(&text);
    if (has_error(err))
        return -1;
    if ((sizes.depth + mtp_layers) * sizes.routing.experts * 3 > MAX_TENSORS)
        return refuse(err, "%s: calls for over the limit of %d tensors", checkpoint->path,
                      MAX_TENSORS);

    sketch.release = &sizes.family->release;
    sketch.stacks = sketch.release->stacks_experts ? expert_layout_of(checkpoint->config) : NULL;
    sketch.prefix =
        sizes.family->has_bare_names || is_headless(checkpoint, sketch.arena) ? "" : "model.";
    if (multimodal) {
        sketch.prefix = multimodal->prefix;
        tower_sketch(multimodal->tower,
                     &(struct settings){ checkpoint->config, checkpoint->folder, .err = err },
                     sizes.hidden, sketch.set);
    }
    read_biases(&sketch, text.config);
    add_text_model(&sketch, checkpoint->config, mtp_layers);
    finish_tensors(&sketch, checkpoint);
    return has_error(err) ? -1 : checkpoint_assemble(checkpoint, err);
}
