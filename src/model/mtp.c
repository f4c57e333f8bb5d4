#include "src/model/mtp.h"

#include <string.h>

#define NUMBERED_ON true, "layers.#", "layers.#.enorm", "layers.#.hnorm", "layers.#.eh_proj"

const struct mtp_names mtp_names[] = {
    [MTP_DEEPSEEK] = { NUMBERED_ON, "layers.#.shared_head.norm", "layers.#.embed_tokens",
                       "layers.#.shared_head.head" },
    [MTP_GLM_5] = { NUMBERED_ON, "layers.#.shared_head.norm", NULL, NULL },
    [MTP_STEP] = { NUMBERED_ON, "layers.#.transformer.shared_head.norm", NULL,
                   "layers.#.transformer.shared_head.output" },
    [MTP_ERNIE] = { false, "model.mtp_block.#", "model.mtp_emb_norm.#", "model.mtp_hidden_norm.#",
                    "model.mtp_linear_proj.#", NULL, NULL, NULL },
    [MTP_QWEN] = { false, "mtp.layers.#", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden",
                   "mtp.fc", "mtp.norm", NULL, NULL },
};

const char *mtp_name(const struct mtp_names *names, const char *pattern, const char *prefix,
                     size_t depth, size_t index, struct arena *arena)
{
    const char *mark = pattern ? strchr(pattern, '#') : NULL;

    if (!mark)
        return pattern;
    return arena_printf(arena, "%s%.*s%zu%s", names->follows_layers ? prefix : "",
                        (int)(mark - pattern), pattern,
                        names->follows_layers ? depth + index : index, mark + 1);
}

static const char *name_in(struct model *model, const struct mtp_names *layout, const char *pattern)
{
    return mtp_name(layout, pattern, model->prefix, model->architecture.depth, 0, &model->arena);
}

static struct module bind_copy(struct binder *binder, const struct mtp_names *layout,
                               const char *pattern)
{
    const char *name = name_in(binder->model, layout, pattern);

    if (!name || !table_get(&binder->model->linears.by_name, name))
        return (struct module){ 0 };
    return bind_linear(binder, name, binder->architecture->vocabulary,
                       binder->architecture->hidden);
}

static struct mtp bind_layout(struct binder *binder, const struct mtp_names *layout)
{
    struct model *model = binder->model;
    uint64_t hidden = model->architecture.hidden;
    struct mtp mtp = {
        .embedding_norm = bind_norm(binder, name_in(model, layout, layout->embedding_norm), hidden),
        .hidden_norm = bind_norm(binder, name_in(model, layout, layout->hidden_norm), hidden),
        .joiner = bind_linear(binder, name_in(model, layout, layout->joiner), hidden, 2 * hidden),
        .embedding = bind_copy(binder, layout, layout->embedding),
        .head = bind_copy(binder, layout, layout->head),
    };

    if (layout->final_norm)
        mtp.final_norm = bind_norm(binder, name_in(model, layout, layout->final_norm), hidden);
    bind_layer(binder, &model->sublayers[model->sublayer_count],
               name_in(model, layout, layout->layer), model->architecture.depth);
    return mtp;
}

static bool has_all_of_mtp(const struct binder *binder)
{
    const struct checkpoint *checkpoint = binder->model->checkpoint;

    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const char *name = checkpoint->tensors.items[i].name;
        if (is_mtp(name, checkpoint->config) && !is_bound(binder, name))
            return false;
    }
    return true;
}

static const struct mtp_names *find_layout(struct model *model)
{
    for (size_t i = 0; i < COUNT_OF(mtp_names); i++) {
        const char *joiner = name_in(model, &mtp_names[i], mtp_names[i].joiner);
        if (table_get(&model->linears.by_name, joiner) && is_mtp(joiner, model->checkpoint->config))
            return &mtp_names[i];
    }
    return NULL;
}

const struct mtp *bind_mtp(struct binder *binder)
{
    struct model *model = binder->model;
    const tensor_list *tensors = &model->checkpoint->tensors;
    const struct mtp_names *layout = find_layout(model);
    struct error ignored = { 0 };

    model->inputs_before_mtp = model->inputs.count;
    if (!layout || !model->head.weight)
        return NULL;
    struct binder trial = binder_make(model, &ignored);
    struct mtp mtp = bind_layout(&trial, layout);
    bool is_whole = !has_error(&ignored) && has_all_of_mtp(&trial) && !mtp.embedding_norm.bias &&
                    !mtp.hidden_norm.bias && !mtp.final_norm.bias;

    for (size_t i = 0; i < tensors->count && is_whole; i++)
        if (is_bound(&trial, tensors->items[i].name))
            table_add(&binder->bound, tensors->items[i].name, &tensors->items[i]);
    binder_free(&trial);
    if (is_whole)
        return arena_copy(&model->arena, &mtp, sizeof mtp);
    model->inputs.count = model->inputs_before_mtp;
    return NULL;
}
