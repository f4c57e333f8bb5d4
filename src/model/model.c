#include "src/model/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Binding goes on after a problem, so that one message lists them all. */
struct binder {
    struct model *model;
    const struct architecture *architecture;
    struct arena *arena;
    struct table bound; /* by tensor name */
    struct error *err;
};

static const char *join(const struct binder *binder, const char *parent, const char *child)
{
    return arena_printf(binder->arena, "%s.%s", parent, child);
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

static struct norm bind_norm(struct binder *binder, const char *module, uint64_t width)
{
    return (struct norm){ bind_vector(binder, join(binder, module, "weight"), width, true),
                          bind_vector(binder, join(binder, module, "bias"), width, false) };
}

static struct module bind_linear(struct binder *binder, const char *module, uint64_t rows,
                                 uint64_t cols)
{
    struct model *model = binder->model;
    const struct linear *linear = table_get(&model->linears.by_name, module);

    if (!linear || linear->rows != rows || linear->cols != cols)
        mismatch(binder, join(binder, module, "weight"),
                 linear ? shape_text(SHAPE(binder->arena, linear->rows, linear->cols)).text
                        : "missing",
                 SHAPE(binder->arena, rows, cols));
    if (!linear)
        return (struct module){ 0 };
    table_add(&binder->bound, linear->tensor->name, linear);
    return (struct module){ linear, bind_vector(binder, join(binder, module, "bias"), rows, false),
                            &model->roundings[linear - model->linears.all.items], NULL };
}

static struct place *add_place(struct binder *binder, struct place place,
                               const struct module *const *consumers, size_t count)
{
    const struct linear *first = consumers[0]->linear;

    if (!first)
        return NULL;
    place.name = first->name;
    place.width = first->cols;
    place.consumers = arena_copy(binder->arena, consumers, count * sizeof(const struct module *));
    place.consumer_count = count;
    if (!place.map.period)
        place.map = (struct channel_map){ place.width, 0, place.width };
    struct place *kept = arena_copy(binder->arena, &place, sizeof place);
    array_push(&binder->model->places, kept);
    return kept;
}

static void bind_attention(struct binder *binder, struct block *block, size_t index)
{
    const struct architecture *sizes = binder->architecture;
    struct attention *attention = &block->attention;
    uint64_t hidden = sizes->hidden, width = sizes->head_width;
    const char *name = block->name;

    attention->q = bind_linear(binder, join(binder, name, "q_proj"), sizes->heads * width, hidden);
    attention->k =
        bind_linear(binder, join(binder, name, "k_proj"), sizes->kv_heads * width, hidden);
    attention->v =
        bind_linear(binder, join(binder, name, "v_proj"), sizes->kv_heads * width, hidden);
    attention->o = bind_linear(binder, join(binder, name, "o_proj"), hidden, sizes->heads * width);
    if (sizes->has_head_norms) {
        attention->q_norm = bind_norm(binder, join(binder, name, "q_norm"), width);
        attention->k_norm = bind_norm(binder, join(binder, name, "k_norm"), width);
    }
    attention->window = attention_window(sizes, index);
    block->input =
        add_place(binder, (struct place){ .space = SPACE_STREAM, .norm = &block->norm },
                  (const struct module *[]){ &attention->q, &attention->k, &attention->v }, 3);

    /* A value head feeds several query heads, whose channels must then share their divisors. */
    struct channel_map map = { width, 0, sizes->heads / sizes->kv_heads * width };
    attention->mixed = add_place(
        binder, (struct place){ .space = SPACE_VALUES, .module = &attention->v, .map = map },
        (const struct module *[]){ &attention->o }, 1);
}

/* Servers keep kv_b_proj in float, so its input is no place. */
static void bind_latent_attention(struct binder *binder, struct block *block)
{
    const struct architecture *sizes = binder->architecture;
    struct attention *attention = &block->attention;
    uint64_t hidden = sizes->hidden, plain = sizes->head_width - sizes->rope.width,
             value = sizes->value_width;
    const char *name = block->name;

    if (sizes->q_rank) {
        attention->q_a = bind_linear(binder, join(binder, name, "q_a_proj"), sizes->q_rank, hidden);
        attention->q_norm = bind_norm(binder, join(binder, name, "q_a_layernorm"), sizes->q_rank);
    }
    attention->q =
        bind_linear(binder, join(binder, name, sizes->q_rank ? "q_b_proj" : "q_proj"),
                    sizes->heads * sizes->head_width, sizes->q_rank ? sizes->q_rank : hidden);
    attention->kv_a = bind_linear(binder, join(binder, name, "kv_a_proj_with_mqa"),
                                  sizes->kv_rank + sizes->rope.width, hidden);
    attention->k_norm = bind_norm(binder, join(binder, name, "kv_a_layernorm"), sizes->kv_rank);
    attention->kv_b = bind_linear(binder, join(binder, name, "kv_b_proj"),
                                  sizes->heads * (plain + value), sizes->kv_rank);
    attention->o = bind_linear(binder, join(binder, name, "o_proj"), hidden, sizes->heads * value);

    block->input =
        add_place(binder, (struct place){ .space = SPACE_STREAM, .norm = &block->norm },
                  (const struct module *[]){ sizes->q_rank ? &attention->q_a : &attention->q,
                                             &attention->kv_a },
                  2);
    if (sizes->q_rank)
        attention->q_latent = add_place(
            binder, (struct place){ .space = SPACE_QUERY_LATENT, .norm = &attention->q_norm },
            (const struct module *[]){ &attention->q }, 1);
    attention->mixed = add_place(binder,
                                 (struct place){ .space = SPACE_VALUES,
                                                 .module = &attention->kv_b,
                                                 .map = { plain + value, plain, value } },
                                 (const struct module *[]){ &attention->o }, 1);
}

static void bind_mlp(struct binder *binder, struct mlp *mlp, const char *name, uint64_t inner,
                     bool is_routed)
{
    uint64_t hidden = binder->architecture->hidden;

    mlp->gate = bind_linear(binder, join(binder, name, "gate_proj"), inner, hidden);
    mlp->up = bind_linear(binder, join(binder, name, "up_proj"), inner, hidden);
    mlp->down = bind_linear(binder, join(binder, name, "down_proj"), hidden, inner);
    mlp->inner =
        add_place(binder, (struct place){ .module = &mlp->up, .mlp = mlp, .is_routed = is_routed },
                  (const struct module *[]){ &mlp->down }, 1);
}

static const struct tensor *bind_router_bias(struct binder *binder, const char *name)
{
    static const char *const owners[] = { "moe_statics", "gate.moe_statics", "gate" };
    const struct tensor *bias = NULL;

    for (size_t i = 0; i < COUNT_OF(owners) && !bias; i++)
        bias = bind_vector(binder,
                           join(binder, join(binder, name, owners[i]), "e_score_correction_bias"),
                           binder->architecture->routing.experts, i + 1 == COUNT_OF(owners));
    return bias;
}

/* Every reader of the norm is a consumer, the router too: it stays float, but must be rescaled. */
static void bind_experts(struct binder *binder, struct block *block, struct place input)
{
    const struct architecture *sizes = binder->architecture;
    struct experts *experts = &block->experts;
    size_t routed = sizes->routing.experts, count = 0;
    const struct module **readers = allocate(2 * routed + 3, sizeof(const struct module *));

    experts->routed = arena_allocate(binder->arena, routed, sizeof *experts->routed);
    for (size_t i = 0; i < routed + (sizes->shared_width > 0) && !has_error(binder->err); i++) {
        struct mlp *mlp = i < routed ? &experts->routed[i] : &block->mlp;
        const char *name = i < routed
                               ? arena_printf(binder->arena, "%s.experts.%zu", block->name, i)
                               : join(binder, block->name, "shared_experts");
        bind_mlp(binder, mlp, name, i < routed ? sizes->expert_width : sizes->shared_width,
                 i < routed);
        readers[count++] = &mlp->gate;
        readers[count++] = &mlp->up;
        if (i + 1 < routed) {
            mlp->gate.next = &mlp[1].gate;
            mlp->up.next = &mlp[1].up;
            mlp->down.next = &mlp[1].down;
        }
    }
    experts->router = bind_linear(binder, join(binder, block->name, "gate"), routed, sizes->hidden);
    if (sizes->has_router_bias)
        experts->router_bias = bind_router_bias(binder, block->name);
    readers[count++] = &experts->router;
    block->input = add_place(binder, input, readers, count);
    free(readers);
}

static void bind_layer(struct binder *binder, size_t index)
{
    const char *name = arena_printf(binder->arena, "%slayers.%zu", binder->model->prefix, index);
    struct block *first = &binder->model->blocks[2 * index], *second = first + 1;
    uint64_t hidden = binder->architecture->hidden, depth = binder->architecture->depth;
    struct place input = { .space = SPACE_STREAM,
                           .norm = &second->norm,
                           .feeds_late_mlp = index >= depth - depth / 10 };

    first->name = join(binder, name, "self_attn");
    first->kind = BLOCK_ATTENTION;
    first->norm = bind_norm(binder, join(binder, name, "input_layernorm"), hidden);
    if (binder->architecture->kv_rank)
        bind_latent_attention(binder, first);
    else
        bind_attention(binder, first, index);

    second->name = join(binder, name, "mlp");
    second->kind = is_sparse_layer(binder->architecture, index) ? BLOCK_EXPERTS : BLOCK_MLP;
    second->norm = bind_norm(binder, join(binder, name, "post_attention_layernorm"), hidden);
    if (second->kind == BLOCK_EXPERTS) {
        bind_experts(binder, second, input);
        return;
    }
    bind_mlp(binder, &second->mlp, second->name, binder->architecture->intermediate, false);
    second->input = add_place(binder, input,
                              (const struct module *[]){ &second->mlp.gate, &second->mlp.up }, 2);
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
    static const char linears[] = "layers.";

    if (!starts_with(name, model->prefix) || !starts_with(name + strlen(model->prefix), linears))
        return NO_LAYER;
    return strtoull(name + strlen(model->prefix) + strlen(linears), NULL, 10);
}

/* For a layer after the last. Some users set the count of prediction layers to 0 and keep their
 * tensors, so the linear that only they have counts too. */
static bool is_prediction_layer(const struct model *model, uint64_t number)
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
        else if (!model->surplus && number != NO_LAYER && !is_prediction_layer(model, number))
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
    struct binder binder = { model, &model->architecture, &model->arena, { 0 }, err };

    if (linears_find(&model->linears, model->checkpoint, err))
        return -1;
    model->prefix = find_prefix(model->checkpoint);
    model->roundings =
        arena_allocate(&model->arena, model->linears.all.count, sizeof *model->roundings);
    model->block_count = 2 * model->architecture.depth;
    model->blocks = arena_allocate(&model->arena, model->block_count, sizeof *model->blocks);
    bind_ends(&binder);
    for (size_t i = 0; i < model->architecture.depth && !has_error(err); i++)
        bind_layer(&binder, i);
    review_unbound(&binder);
    table_free(&binder.bound);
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
                             model->checkpoint->path, model->architecture.model_type,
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
    free(model->places.items);
    linears_free(&model->linears);
    arena_free(&model->arena);
    free(model);
}

int model_simulate(struct model *model, struct error *err)
{
    for (size_t i = 0; i < model->linears.all.count; i++)
        if (activations_describe(&model->roundings[i], &model->linears.all.items[i],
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
        if (layer_number(model, linear->name) < sizes->depth)
            *(experts_prefix(linear->name) ? &routed : &others) += linear->rows * linear->cols;
    }
    return others + routed / MAX(sizes->routing.experts, 1) * sizes->routing.picks;
}
