#include "src/model/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "src/model/groups.h"
#include "src/model/mtp.h"

/* transformers saves a model that has no head without a prefix, and one for question answering
 * under "transformer.". It spells the text model of a multimodal one in several ways. */
static const char *find_prefix(const struct checkpoint *checkpoint)
{
    const struct multimodal *multimodal = multimodal_of(checkpoint->config);
    const char *const *prefixes = multimodal
                                      ? LIST("model.language_model.", "language_model.model.",
                                             "model.text_model.", "language_model.")
                                      : LIST("model.", "", "transformer.", "model.language_model.");

    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        for (size_t k = 0; prefixes[k]; k++) {
            const char *name = checkpoint->tensors.items[i].name;
            if (starts_with(name, prefixes[k]) &&
                starts_with(name + strlen(prefixes[k]), "layers."))
                return prefixes[k];
        }
    return multimodal ? multimodal->prefix : "model.";
}

/* A model's own code may name its classifier otherwise, and vLLM can make one from lm_head. */
static void bind_score(struct binder *binder)
{
    struct model *model = binder->model;
    json_object *config = model->checkpoint->config;
    const struct linear *score = table_get(&model->linears.by_name, "score");
    bool is_required = config_is_class(config, LIST("*Classification")) &&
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
    bool is_causal = (sizes->family->has_bare_names ||
                      !matches_any(model->prefix, LIST("", "transformer.", "language_model."))) &&
                     !model->score.linear &&
                     !config_is_class(checkpoint->config,
                                      LIST("*Classification", "*QuestionAnswering", "*Model"));

    if (table_get(&model->linears.by_name, model->head_name) || (is_causal && !sizes->is_tied))
        model->head = bind_linear(binder, model->head_name, sizes->vocabulary, sizes->hidden);
    else if (is_causal)
        model->head = model->embedding;
    /* sentence-transformers pools the states, whatever the class. */
    model->gives_states = !is_causal || path_exists(arena_printf(binder->arena, "%s/modules.json",
                                                                 checkpoint->folder));
}

static void bind_projectors(struct binder *binder)
{
    struct model *model = binder->model;
    const struct multimodal *multimodal = multimodal_of(model->checkpoint->config);

    for (size_t i = 0; multimodal && multimodal->projectors && i < model->linears.all.count; i++) {
        const struct linear *linear = &model->linears.all.items[i];
        if (matches_any(linear->name, multimodal->projectors))
            array_push(&model->projectors, bind_linear(binder, linear->name,
                                                       binder->architecture->hidden, linear->cols));
    }
}

static void bind_ends(struct binder *binder)
{
    struct model *model = binder->model;
    const struct architecture *sizes = binder->architecture;

    model->embedding =
        bind_linear(binder, embedding_name_for(sizes->family, model->prefix, binder->arena),
                    sizes->vocabulary, sizes->hidden);
    if (sizes->hyper.streams && !sizes->family->lacks_head_connection)
        model->head_connection = bind_block(binder, "", &head_connection);
    model->final_norm =
        bind_norm(binder, arena_printf(binder->arena, "%snorm", model->prefix), sizes->hidden);
    bind_score(binder);
    bind_head(binder);
    bind_projectors(binder);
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
    json_object *config = config_of_text_model(model->checkpoint->config);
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
        if (is_bound(binder, tensor->name))
            continue;
        /* A tower meets the text model only through its projectors. */
        if (model->projectors.count && tower_of(tensor->name))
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

static int check_names(const struct model *model, struct error *err)
{
    const struct family *family = model->architecture.family;

    if (!family->has_bare_names || !*find_prefix(model->checkpoint))
        return 0;
    return unsupported_input(err,
                             "%s: requant runs a %s model only under the names of its release, "
                             "which begin with embed, layers and head",
                             model->checkpoint->path, family->model_type);
}

static int bind_model(struct model *model, struct error *err)
{
    if (check_names(model, err) || linears_find(&model->linears, model->checkpoint, err))
        return -1;
    struct binder binder = binder_make(model, err);

    model->prefix = find_prefix(model->checkpoint);
    model->head_name = head_name_for(model->architecture.family, model->prefix);
    model->roundings =
        arena_allocate(&model->arena, model->linears.all.count, sizeof *model->roundings);
    model->sublayer_count = SUBLAYERS_PER_LAYER * model->architecture.depth;
    model->sublayers = arena_allocate(&model->arena, model->sublayer_count + SUBLAYERS_PER_LAYER,
                                      sizeof *model->sublayers);
    bind_ends(&binder);
    for (size_t layer = 0; layer < model->architecture.depth && !has_error(err); layer++)
        bind_layer(&binder, &model->sublayers[SUBLAYERS_PER_LAYER * layer],
                   arena_printf(&model->arena, "%slayers.%zu", model->prefix, layer), layer);
    if (!has_error(err))
        model->mtp = bind_mtp(&binder);
    review_unbound(&binder);
    binder_free(&binder);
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

    if (architecture_read(&model->architecture, checkpoint, err) || bind_model(model, err) ||
        check_no_strays(model, err)) {
        model_close(model);
        return NULL;
    }
    model_find_groups(model);
    return model;
}

void model_drop_mtp(struct model *model)
{
    if (!model->mtp)
        return;
    if (!model->unbound)
        model->unbound = model->mtp->joiner.weight;
    model->inputs.count = model->inputs_before_mtp;
    model->mtp = NULL;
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
    free(model->projectors.items);
    free(model->groups.items);
    linears_free(&model->linears);
    arena_free(&model->arena);
    free(model);
}

int model_check_length(const struct model *model, size_t tokens, struct error *err)
{
    uint64_t reach = model->architecture.indexer.reach;

    if (!reach || tokens <= reach)
        return 0;
    return refuse(err,
                  "%s: a sample has %zu tokens, but past %" PRIu64
                  " this model attends only to the keys that its indexer picks, which requant does "
                  "not run; use --seq-len %" PRIu64,
                  model->checkpoint->path, tokens, reach, reach);
}

int model_simulate(struct model *model, struct error *err)
{
    for (size_t i = 0; i < model->linears.all.count; i++)
        if (input_rounding_read(&model->roundings[i], &model->linears.all.items[i],
                                model->checkpoint, err))
            return -1;
    for (size_t i = 0; i < model->sublayer_count; i++) {
        const struct linear *keys = cache_keys_of(&model->sublayers[i]);
        if (keys && cache_rounding_read(&model->sublayers[i].cache, keys, model->checkpoint,
                                        &model->arena, err))
            return -1;
    }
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
