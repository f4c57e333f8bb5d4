#include "src/model/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Binding goes on after a problem, so that one message lists them all. */
struct binder {
    struct model *model;
    const struct architecture *architecture;
    struct arena *arena;
    struct rename renames[MAX_RENAMES]; /* those of the family that the checkpoint follows */
    struct table bound;                 /* by tensor name */
    ARRAY(struct module *) readers;     /* of the norm of the sublayer being bound */
    struct error *err;
};

static const char *join(const struct binder *binder, const char *parent, const char *child)
{
    return arena_printf(binder->arena, "%s.%s", parent, own_name(binder->renames, child));
}

static void mismatch(const struct binder *binder, const char *name, const char *found,
                     struct shape wanted)
{
    error_add(binder->err, BLAME_INPUT,
              "%s: %s is %s, but " CONFIG_NAME
              " calls for floats of shape %s; check that the config and all the shards are of one "
              "release",
              binder->model->checkpoint->path, name, found, shape_text(wanted).text);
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
                 (struct shape){ 1, &length });
    return tensor;
}

static struct module bind_norm(struct binder *binder, const char *name, uint64_t width)
{
    const struct tensor *weight = bind_vector(binder, join(binder, name, "weight"), width, true);

    return (struct module){ .weight = weight,
                            .bias = bind_vector(binder, join(binder, name, "bias"), width, false) };
}

static struct module bind_linear(struct binder *binder, const char *name, uint64_t rows,
                                 uint64_t cols)
{
    struct model *model = binder->model;
    const struct linear *linear = table_get(&model->linears.by_name, name);

    if (!linear || linear->rows != rows || linear->cols != cols)
        mismatch(binder, join(binder, name, "weight"),
                 linear ? shape_text(SHAPE(binder->arena, linear->rows, linear->cols)).text
                        : "missing",
                 SHAPE(binder->arena, rows, cols));
    if (!linear)
        return (struct module){ 0 };
    table_add(&binder->bound, linear->tensor->name, linear);
    return (struct module){ .weight = linear->tensor,
                            .bias = bind_vector(binder, join(binder, name, "bias"), rows, false),
                            .linear = linear,
                            .rounding = &model->roundings[linear - model->linears.all.items] };
}

static struct module bind_part(struct binder *binder, const char *parent,
                               const struct block_part *part, const struct block_sizes *sizes)
{
    const char *name = join(binder, parent, part->name);
    uint64_t rows = sizes->of[part->rows];

    if (part->type == PART_LINEAR)
        return bind_linear(binder, name, rows, sizes->of[part->cols]);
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

/* Gives a linear the input that another part of its block produces. */
static void connect(struct binder *binder, const struct block *block, struct module *consumer,
                    const struct block_sizes *sizes)
{
    struct module *producer = &block->modules[consumer->part->reads];
    struct linear_input *input =
        add_input(binder, producer, producer->part->writes, consumer->linear->cols);

    if (input->space == SPACE_VALUES)
        input->map = sizes->values;
    input->is_routed = block->kind == &routed_expert_block;
    set_consumers(binder, input, &consumer, 1);
}

static struct block bind_block(struct binder *binder, const char *name,
                               const struct block_kind *kind)
{
    struct block_sizes sizes = kind->measure(binder->architecture);
    struct block block = { kind,
                           arena_allocate(binder->arena, kind->part_count, sizeof *block.modules) };

    for (size_t i = 0; i < kind->part_count; i++) {
        const struct block_part *part = &kind->parts[i];
        struct module *module = &block.modules[i];
        if (has_part(&sizes, part))
            *module = bind_part(binder, name, part, &sizes);
        module->part = part;
        if (module->linear && part->reads == BLOCK_INPUT)
            array_push(&binder->readers, module);
        else if (module->linear && part->reads != FLOAT_INPUT)
            connect(binder, &block, module, &sizes);
    }
    return block;
}

static void bind_experts(struct binder *binder, struct sublayer *sublayer)
{
    const struct architecture *sizes = binder->architecture;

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
        sublayer->shared_expert = bind_block(binder, join(binder, sublayer->name, "shared_experts"),
                                             &shared_expert_block);
}

/* Every reader of the norm is a consumer, a router too: it stays float, but must be rescaled.
 * Statistics files have attention's input before its inner ones, and an MLP's after them. */
static void bind_sublayer(struct binder *binder, size_t layer, size_t which)
{
    const struct architecture *sizes = binder->architecture;
    struct sublayer_layout layout = layer_layout_of(sizes, layer).sublayers[which];
    struct sublayer *sublayer = &binder->model->sublayers[SUBLAYERS_PER_LAYER * layer + which];
    const char *parent = arena_printf(binder->arena, "%slayers.%zu", binder->model->prefix, layer);
    struct linear_input *input = NULL;

    binder->readers.count = 0;
    sublayer->name = join(binder, parent, layout.name);
    sublayer->norm = bind_norm(binder, join(binder, parent, layout.norm_name), sizes->hidden);
    sublayer->window = layout.window;
    if (which == ATTENTION_SUBLAYER)
        input = add_input(binder, &sublayer->norm, SPACE_STREAM, sizes->hidden);
    if (layout.block == &mixture_block)
        bind_experts(binder, sublayer);
    sublayer->block = bind_block(binder, sublayer->name, layout.block);
    if (!input) {
        input = add_input(binder, &sublayer->norm, SPACE_STREAM, sizes->hidden);
        input->feeds_late_mlp = layer >= sizes->depth - sizes->depth / 10;
    }
    if (binder->readers.count)
        set_consumers(binder, input, binder->readers.items, binder->readers.count);
}

/* transformers saves a model that has no head without the prefix. */
static const char *find_prefix(const struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const char *name = checkpoint->tensors.items[i].name;
        if (starts_with(name, "model.layers."))
            break;
        if (starts_with(name, "layers."))
            return "";
        if (starts_with(name, "transformer.layers.")) /* for question answering */
            return "transformer.";
    }
    return "model.";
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

static bool is_of_class(json_object *config, const char *const *globs)
{
    json_object *classes = json_member(config, "architectures");
    const char *name =
        json_length(classes) ? json_text(json_object_array_get_idx(classes, 0)) : NULL;

    return name && matches_any(name, globs);
}

/* A model's own code may name its classifier otherwise, and vLLM can make one from lm_head. */
static void bind_score(struct binder *binder)
{
    struct model *model = binder->model;
    json_object *config = model->checkpoint->config;
    const struct linear *score = table_get(&model->linears.by_name, "score");
    bool is_required = is_of_class(config, LIST("*Classification")) &&
                       !json_member(config, "auto_map") &&
                       !json_member(config, "classifier_from_token");
    struct lh_table *labels = json_object_get_object(json_member(config, "id2label"));
    uint64_t rows = labels ? lh_table_length(labels) : 2; /* transformers' default */

    if (score || is_required)
        model->score =
            bind_linear(binder, "score", score ? score->rows : rows, binder->architecture->hidden);
}

/* Classifiers and embedding models have a family's model_type, and some even the class of its
 * causal model, but they need no head. */
static void bind_head(struct binder *binder)
{
    struct model *model = binder->model;
    const struct architecture *sizes = binder->architecture;
    const struct checkpoint *checkpoint = model->checkpoint;
    bool is_causal =
        text_is(model->prefix, "model.") && !model->score.linear &&
        !is_of_class(checkpoint->config, LIST("*Classification", "*QuestionAnswering", "*Model"));

    if (table_get(&model->linears.by_name, "lm_head") || (is_causal && !sizes->is_tied))
        model->head = bind_linear(binder, "lm_head", sizes->vocabulary, sizes->hidden);
    else if (is_causal)
        model->head = model->embedding;
    /* sentence-transformers pools the states, whatever the class. */
    model->gives_states = !is_causal || path_exists(arena_printf(binder->arena, "%s/modules.json",
                                                                 checkpoint->folder));
}

static void bind_ends(struct binder *binder)
{
    struct model *model = binder->model;
    const struct architecture *sizes = binder->architecture;

    model->embedding =
        bind_linear(binder, arena_printf(binder->arena, "%sembed_tokens", model->prefix),
                    sizes->vocabulary, sizes->hidden);
    model->final_norm =
        bind_norm(binder, arena_printf(binder->arena, "%snorm", model->prefix), sizes->hidden);
    bind_score(binder);
    bind_head(binder);
}

#define NO_LAYER UINT64_MAX

static uint64_t layer_number(const struct model *model, const char *name)
{
    static const char layers[] = "layers.";

    if (!starts_with(name, model->prefix) || !starts_with(name + strlen(model->prefix), layers))
        return NO_LAYER;
    return strtoull(name + strlen(model->prefix) + strlen(layers), NULL, 10);
}

/* For a layer after the last. Some users set the count of MTP layers to 0 and keep their
 * tensors, so the linear that only they have counts too. */
static bool is_declared_mtp(const struct model *model, uint64_t number)
{
    json_object *config = model->checkpoint->config;
    int64_t count =
        json_integer(config, "num_nextn_predict_layers", json_integer(config, "num_mtp_layers", 0));
    char joiner[64];

    snprintf(joiner, sizeof joiner, "%slayers.%" PRIu64 ".eh_proj", model->prefix, number);
    return number - model->architecture.depth < (uint64_t)MAX(count, 0) ||
           table_get(&model->linears.by_name, joiner);
}

static void review_unbound(const struct binder *binder)
{
    struct model *model = binder->model;
    const struct checkpoint *checkpoint = model->checkpoint;
    uint64_t depth = model->architecture.depth;

    for (size_t i = 0; i < checkpoint->tensors.count && !has_error(binder->err); i++) {
        const struct tensor *tensor = &checkpoint->tensors.items[i];
        if (ends_with(tensor->name, ".inv_freq") || table_get(&binder->bound, tensor->name))
            continue;
        uint64_t number = layer_number(model, tensor->name);
        if (!model->unbound)
            model->unbound = tensor;
        if (number < depth)
            name_list_add(&model->strays, tensor->name);
        else if (!model->surplus && number != NO_LAYER && !is_declared_mtp(model, number))
            model->surplus = tensor;
    }
}

int model_check_depth(const struct model *model, struct error *err)
{
    if (!model->surplus)
        return 0;
    return refuse(err,
                  "%s: has a tensor %s, but num_hidden_layers is %" PRIu64 " in " CONFIG_NAME
                  "; correct that, or num_nextn_predict_layers if this is a prediction layer",
                  model->checkpoint->path, model->surplus->name, model->architecture.depth);
}

static int bind_model(struct model *model, struct error *err)
{
    struct binder binder = { model, &model->architecture, &model->arena, .err = err };

    if (linears_find(&model->linears, model->checkpoint, err))
        return -1;
    model->prefix = find_prefix(model->checkpoint);
    model->roundings =
        arena_allocate(&model->arena, model->linears.all.count, sizeof *model->roundings);
    model->sublayer_count = SUBLAYERS_PER_LAYER * model->architecture.depth;
    model->sublayers =
        arena_allocate(&model->arena, model->sublayer_count, sizeof *model->sublayers);
    find_renames(&binder);
    bind_ends(&binder);
    for (size_t layer = 0; layer < model->architecture.depth && !has_error(err); layer++)
        for (size_t which = 0; which < SUBLAYERS_PER_LAYER; which++)
            bind_sublayer(&binder, layer, which);
    review_unbound(&binder);
    table_free(&binder.bound);
    free(binder.readers.items);
    return has_error(err) ? -1 : 0;
}

/* A stray tensor in a layer means a variant of the family that we would run, and smooth, wrongly.
 */
static int check_no_strays(const struct model *model, struct error *err)
{
    if (!model->strays.count)
        return 0;
    return unsupported_input(err,
                             "%s: its layers have tensors that are no part of a %s model, and "
                             "that requant does not understand: %s",
                             model->checkpoint->path, model->architecture.family->model_type,
                             model->strays.text);
}

static struct model *model_make(const struct checkpoint *checkpoint)
{
    struct model *model = allocate(1, sizeof *model);

    model->checkpoint = checkpoint;
    return model;
}

struct model *model_open(const struct checkpoint *checkpoint, struct error *err)
{
    struct model *model = model_make(checkpoint);

    if (!architecture_read(&model->architecture, checkpoint, err) && !bind_model(model, err) &&
        !check_no_strays(model, err))
        return model;
    model_close(model);
    return NULL;
}

bool model_can_be_checked(const struct checkpoint *checkpoint)
{
    struct architecture architecture;
    struct error why = { 0 };

    architecture_read_shapes(&architecture, checkpoint, &why);
    return !why.is_unsupported;
}

int model_check(const struct checkpoint *checkpoint, struct error *err)
{
    if (!model_can_be_checked(checkpoint))
        return 0;
    struct model *model = model_make(checkpoint);

    if (!architecture_read_shapes(&model->architecture, checkpoint, err)) {
        bind_model(model, err);
        model_check_depth(model, err);
        architecture_read_arithmetic(&model->architecture, checkpoint, err);
    }
    int status = has_error(err) ? -1 : check_no_strays(model, err);
    model_close(model);
    return status;
}

void model_close(struct model *model)
{
    if (!model)
        return;
    free(model->inputs.items);
    linears_free(&model->linears);
    arena_free(&model->arena);
    free(model);
}

int model_simulate(struct model *model, struct error *err)
{
    for (size_t i = 0; i < model->linears.all.count; i++)
        if (input_rounding_read(&model->roundings[i], &model->linears.all.items[i],
                                model->checkpoint, err))
            return -1;
    return 0;
}

uint64_t model_active_parameters(const struct model *model)
{
    const struct architecture *sizes = &model->architecture;
    uint64_t routed = 0, others = 0;

    for (size_t i = 0; i < model->linears.all.count; i++) {
        const struct linear *linear = &model->linears.all.items[i];
        if (layer_number(model, linear->name) >= sizes->depth)
            continue;
        if (experts_prefix(linear->name))
            routed += linear->rows * linear->cols;
        else
            others += linear->rows * linear->cols;
    }
    return others + routed / MAX(sizes->routing.experts, 1) * sizes->routing.top_k;
}

uint64_t model_widest_input(const struct model *model)
{
    uint64_t widest = 0;

    for (size_t i = 0; i < model->inputs.count; i++)
        widest = MAX(widest, model->inputs.items[i]->width);
    return widest;
}
