#include "src/model/groups.h"

const char *group_name_of(const char *linear, json_object *config, struct arena *arena)
{
    const char *fused = fused_group_of(linear, config, arena);

    return fused ? fused : linear;
}

static size_t number_of(struct model *model, const char *name)
{
    for (size_t i = model->groups.count; i; i--)
        if (text_is(model->groups.items[i - 1], name))
            return i;
    array_push(&model->groups, name);
    return model->groups.count;
}

static void number_block(struct model *model, const struct block *block)
{
    for (size_t i = 0; block->kind && i < block->kind->part_count; i++) {
        const struct linear *linear = block->modules[i].linear;
        if (linear && linear->role == ROLE_PROJECTION)
            block->modules[i].group = number_of(
                model, group_name_of(linear->name, model->checkpoint->config, &model->arena));
    }
}

void model_find_groups(struct model *model)
{
    for (size_t i = 0; i < model->sublayer_count; i++) {
        struct sublayer *sublayer = &model->sublayers[i];

        number_block(model, &sublayer->block);
        number_block(model, &sublayer->shared_expert);
        if (sublayer->expert_count)
            number_block(model, &sublayer->experts[0]);
        for (size_t expert = 1; expert < sublayer->expert_count; expert++)
            for (size_t k = 0; k < sublayer->experts[0].kind->part_count; k++)
                sublayer->experts[expert].modules[k].group = sublayer->experts[0].modules[k].group;
        sublayer->last_group = model->groups.count;
    }
}
