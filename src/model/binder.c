#include "src/model/binder.h"

#include <stdlib.h>
#include <string.h>

static const char *join(const struct binder *binder, const char *parent, const char *child)
{
    return own_path(binder->renames, parent, child, binder->arena);
}

static void mismatch(const struct binder *binder, const char *name, const char *found,
                     struct shape wanted, bool has_indices)
{
    error_add(binder->err, BLAME_INPUT,
              "%s: %s is %s, but " CONFIG_NAME
              " calls for %s of shape %s; check that the config and all the shards are of one "
              "release",
              binder->model->checkpoint->path, name, found, has_indices ? "integers" : "floats",
              shape_text(wanted).text);
}

static const struct tensor *bind_vector(struct binder *binder, const char *name, uint64_t length,
                                        bool is_required)
{
    const struct tensor *tensor = table_get(&binder->model->checkpoint->by_name, name);

    if (tensor)
        table_add(&binder->bound, tensor->name, tensor);
    if (tensor ? tensor->rows != 1 || tensor->cols != length || !is_plain_float(tensor->data->dtype)
               : is_required)
        mismatch(binder, name, tensor ? shape_text(tensor->shape).text : "missing",
                 (struct shape){ 1, &length }, false);
    return tensor;
}

struct module bind_norm(struct binder *binder, const char *name, uint64_t width)
{
    const struct tensor *weight = bind_vector(binder, join(binder, name, "weight"), width, true);

    return (struct module){ .weight = weight,
                            .bias = bind_vector(binder, join(binder, name, "bias"), width, false),
                            .offset = binder->architecture->family->norm_offset };
}

struct module bind_linear(struct binder *binder, const char *name, uint64_t rows, uint64_t cols)
{
    struct model *model = binder->model;
    const struct linear *linear = table_get(&model->linears.by_name, name);

    if (!linear || linear->rows != rows || linear->cols != cols)
        mismatch(binder, join(binder, name, "weight"),
                 linear ? shape_text(SHAPE(binder->arena, linear->rows, linear->cols)).text
                        : "missing",
                 SHAPE(binder->arena, rows, cols), false);
    if (!linear)
        return (struct module){ 0 };
    table_add(&binder->bound, linear->whole->name, linear);
    if (linear->whole_bias)
        table_add(&binder->bound, linear->whole_bias->name, linear);
    const struct tensor *bias = bind_vector(binder, join(binder, name, "bias"), rows, false);
    return (struct module){ .weight = linear->tensor,
                            .bias = bias ? bias : linear->bias,
                            .linear = linear,
                            .rounding = &model->roundings[linear - model->linears.all.items] };
}

static struct module bind_tensor(struct binder *binder, const char *name, struct shape wanted,
                                 bool has_indices)
{
    const struct tensor *tensor = table_get(&binder->model->checkpoint->by_name, name);

    if (!tensor) {
        mismatch(binder, name, "missing", wanted, has_indices);
        return (struct module){ 0 };
    }
    enum dtype dtype = tensor->data->dtype;
    table_add(&binder->bound, tensor->name, tensor);
    if (!shape_equal(tensor->shape, wanted) ||
        !(has_indices ? dtype == DTYPE_I32 || dtype == DTYPE_I64 : is_plain_float(dtype)))
        mismatch(binder, name, shape_text(tensor->shape).text, wanted, has_indices);
    return (struct module){ .weight = tensor };
}

static struct module bind_part(struct binder *binder, const char *parent,
                               const struct block_part *part, const struct block_sizes *sizes)
{
    const char *name = join(binder, parent, part->name);
    uint64_t rows = sizes->of[part->rows], cols = sizes->of[part->cols];

    if (part->type == PART_LINEAR)
        return bind_linear(binder, name, rows, cols);
    if (part->type == PART_CONVOLUTION)
        return bind_tensor(binder, join(binder, name, "weight"),
                           SHAPE(binder->arena, rows, 1, cols), false);
    if (has_columns(part))
        return bind_tensor(binder, name, SHAPE(binder->arena, rows, cols),
                           part->type == PART_INDICES);
    if (part->type == PART_NORM)
        return bind_norm(binder, name, rows);
    for (const char *const *other = part->other_names; other && *other; other++) {
        const struct tensor *found = bind_vector(binder, join(binder, parent, *other), rows, false);
        if (found)
            return (struct module){ .weight = found };
    }
    return (struct module){ .weight = bind_vector(binder, name, rows, true) };
}

static struct linear_input *add_input(struct binder *binder, struct module *producer,
                                      enum space space, uint64_t width)
{
    struct linear_input *input = arena_allocate(binder->arena, 1, sizeof *input);

    *input = (struct linear_input){ .index = binder->model->inputs.count,
                                    .width = width,
                                    .space = space,
                                    .producer = producer,
                                    .map = { width, 0, width } };
    if (producer)
        producer->output = input;
    array_push(&binder->model->inputs, input);
    return input;
}

static void set_consumers(struct binder *binder, struct linear_input *input,
                          struct module *const *consumers, size_t count)
{
    input->name = consumers[0]->linear->name;
    input->consumers = arena_copy(binder->arena, consumers, count * sizeof(struct module *));
    input->consumer_count = count;
    for (size_t i = 0; i < count; i++)
        consumers[i]->input = input;
}

/* Gives the linears that read a part of their block, the one of this index first, their input. */
static void connect(struct binder *binder, const struct block *block, size_t first,
                    const struct block_sizes *sizes)
{
    int part = block->modules[first].part->reads;
    struct module *producer = &block->modules[part];
    struct module **consumers = allocate(block->kind->part_count, sizeof(struct module *));
    uint64_t width = block->modules[first].linear->cols;
    size_t count = 0;
    struct linear_input *input = sizes->fixed_parts & (1u << part)
                                     ? add_input(binder, NULL, SPACE_FIXED, width)
                                     : add_input(binder, producer, producer->part->writes, width);

    if (input->space == SPACE_VALUES)
        input->map = sizes->values;
    input->is_routed = block->kind == &routed_expert_block;
    for (size_t i = first; i < block->kind->part_count; i++)
        if (block->modules[i].linear && block->modules[i].part->reads == part)
            consumers[count++] = &block->modules[i];
    set_consumers(binder, input, consumers, count);
    free(consumers);
}

struct block bind_block(struct binder *binder, const char *parent, const struct block_kind *kind)
{
    struct block_sizes sizes = kind->measure(binder->architecture);
    struct block block = { kind,
                           arena_allocate(binder->arena, kind->part_count, sizeof *block.modules) };

    for (size_t i = 0; i < kind->part_count; i++) {
        if (has_part(&sizes, &kind->parts[i]))
            block.modules[i] = bind_part(binder, parent, &kind->parts[i], &sizes);
        block.modules[i].part = &kind->parts[i];
    }
    for (size_t i = 0; i < kind->part_count; i++) {
        struct module *module = &block.modules[i];
        if (module->linear && module->part->reads == BLOCK_INPUT)
            array_push(&binder->readers, module);
        else if (module->linear && module->part->reads != FLOAT_INPUT && !module->input)
            connect(binder, &block, i, &sizes);
    }
    return block;
}

static void bind_experts(struct binder *binder, struct sublayer *sublayer, const char *layer)
{
    const struct architecture *sizes = binder->architecture;
    const char *parent = sizes->family->mixture->has_shared_in_layer ? layer : sublayer->name;

    sublayer->expert_count = sizes->routing.experts;
    sublayer->experts = arena_allocate(binder->arena, sublayer->expert_count, sizeof(struct block));
    for (size_t i = 0; i < sublayer->expert_count && !has_error(binder->err); i++) {
        const char *name = arena_printf(binder->arena, "%s.experts.%zu", sublayer->name, i);
        struct block *expert = &sublayer->experts[i];
        *expert = bind_block(binder, name, &routed_expert_block);
        if (i == 0)
            continue;
        for (size_t part = 0; part < expert->kind->part_count; part++)
            sublayer->experts[i - 1].modules[part].next = &expert->modules[part];
    }
    if (sizes->shared_width && !has_error(binder->err))
        sublayer->shared_expert =
            bind_block(binder, join(binder, parent, "shared_experts"), &shared_expert_block);
}

static struct module bind_stream_norm(struct binder *binder, const char *layer, const char *name)
{
    if (!name)
        return (struct module){ 0 };
    return bind_norm(binder, join(binder, layer, name), binder->architecture->hidden);
}

/* Every reader of the norm is a consumer, a router too: it stays float, but must be rescaled.
 * Statistics files have attention's input before its inner ones, and an MLP's after them. */
static void bind_sublayer(struct binder *binder, struct sublayer *sublayer, const char *layer,
                          const struct sublayer_layout *layout, bool is_input_first)
{
    uint64_t hidden = binder->architecture->hidden;
    struct linear_input *input = NULL;

    binder->readers.count = 0;
    sublayer->name = join(binder, layer, layout->name);
    sublayer->window = layout->window;
    sublayer->rope = layout->rope;
    sublayer->norm = bind_stream_norm(binder, layer, layout->norm_name);
    sublayer->output_norm = bind_stream_norm(binder, layer, layout->output_norm_name);
    sublayer->routed_norm = bind_stream_norm(binder, layer, layout->routed_norm_name);
    if (layout->scalar_name)
        sublayer->scalar.weight =
            bind_vector(binder, join(binder, layer, layout->scalar_name), 1, true);
    if (layout->connection)
        sublayer->connection = bind_block(binder, layer, layout->connection);
    if (is_input_first)
        input = add_input(binder, &sublayer->norm, SPACE_STREAM, hidden);
    if (layout->block->has_experts)
        bind_experts(binder, sublayer, layer);
    sublayer->block = bind_block(binder, sublayer->name, layout->block);
    if (!input)
        input = add_input(binder, &sublayer->norm, SPACE_STREAM, hidden);
    if (binder->readers.count)
        set_consumers(binder, input, binder->readers.items, binder->readers.count);
}

void bind_layer(struct binder *binder, struct sublayer *sublayers, const char *name, size_t number)
{
    struct layer_layout layout = layer_layout_of(binder->architecture, number);

    bind_sublayer(binder, &sublayers[ATTENTION_SUBLAYER], name,
                  &layout.sublayers[ATTENTION_SUBLAYER], true);
    bind_sublayer(binder, &sublayers[MLP_SUBLAYER], name, &layout.sublayers[MLP_SUBLAYER], false);
}

/* transformers 5 can save any family under the usual names. */
static void find_renames(struct binder *binder)
{
    const struct rename *renames = binder->architecture->family->renames;
    const tensor_list *tensors = &binder->model->checkpoint->tensors;

    for (size_t i = 0; i < MAX_RENAMES && renames[i].own; i++) {
        const char *component = arena_printf(binder->arena, ".%s.", renames[i].own);
        for (size_t k = 0; k < tensors->count && !binder->renames[i].own; k++)
            if (strstr(tensors->items[k].name, component))
                binder->renames[i] = renames[i];
    }
}

struct binder binder_make(struct model *model, struct error *err)
{
    struct binder binder = { model, &model->architecture, &model->arena, .err = err };

    find_renames(&binder);
    return binder;
}

void binder_free(struct binder *binder)
{
    table_free(&binder->bound);
    free(binder->readers.items);
}

bool is_bound(const struct binder *binder, const char *tensor)
{
    return ends_with(tensor, ".inv_freq") || table_get(&binder->bound, tensor);
}
