#include "src/source/activations.h"

#include <float.h>
#include <stdlib.h>

#include "quant/floats.h"
#include "src/source/pattern.h"

/* One of a compressed-tensors group's `targets`. */
struct target {
    struct pattern *pattern; /* NULL for a name */
    const char *text;
    json_object *inputs;
};

struct describer {
    struct arena arena;
    const struct checkpoint *checkpoint;
    ARRAY(struct target) targets;
    struct reader *reader;
    struct error *err;
};

static int collect_targets(struct describer *describer)
{
    json_object *groups = json_member(describer->checkpoint->dialect.rules, "config_groups");

    for (struct lh_entry *at = json_members(groups); at; at = at->next) {
        json_object *targets = json_member(lh_entry_v(at), "targets");
        for (size_t i = 0; i < json_length(targets); i++) {
            struct target target = { NULL, json_text(json_object_array_get_idx(targets, i)),
                                     json_member(lh_entry_v(at), "input_activations") };
            if (target.text && starts_with(target.text, "re:")) {
                /* Python's re.match() anchors the start alone. */
                const char *open_ended =
                    arena_printf(&describer->arena, "re:(?:%s).*", target.text + 3);
                target.pattern = pattern_compile(open_ended, describer->err);
                if (!target.pattern)
                    return -1;
            }
            array_push(&describer->targets, target);
        }
    }
    return 0;
}

/* As in compressed-tensors: the name itself, then a regex, then the class. */
static const struct target *target_of(const struct describer *describer, const char *name)
{
    const struct target *by_regex = NULL, *by_class = NULL;

    for (size_t i = 0; i < describer->targets.count; i++) {
        const struct target *target = &describer->targets.items[i];
        if (text_is(target->text, name))
            return target;
        if (!by_regex && target->pattern && pattern_matches(target->pattern, name))
            by_regex = target;
        if (!by_class && text_is(target->text, "Linear"))
            by_class = target;
    }
    return by_regex ? by_regex : by_class;
}

static int read_static_grid(struct describer *describer, const struct layer *layer,
                            struct input_rounding *rounding)
{
    const struct shard_set *shards = &describer->checkpoint->shards;
    const struct stored_tensor *scale = shards_find(shards, layer->name, ".input_scale");
    const struct stored_tensor *zero = shards_find(shards, layer->name, ".input_zero_point");

    if (!scale || (!zero && !rounding->is_symmetric))
        return refuse(
            describer->err,
            "%s: %s is described as static, but lacks its input_%s; quantize the model again",
            describer->checkpoint->path, layer->name, scale ? "zero_point" : "scale");
    if (reader_read_number(describer->reader, scale, &rounding->grid.scale, describer->err))
        return -1;
    return zero ? reader_read_number(describer->reader, zero, &rounding->grid.zero_point,
                                     describer->err)
                : 0;
}

static int describe(struct describer *describer, const struct layer *layer,
                    struct input_rounding *rounding)
{
    const struct target *target = target_of(describer, layer->name);

    if (!target)
        return refuse(
            describer->err,
            "%s: %s is quantized, but no group's targets match it; quantize the model again",
            describer->checkpoint->dialect.path, layer->name);
    json_object *inputs = target->inputs;
    if (!inputs)
        return 0;
    int64_t group = json_integer(inputs, "group_size", 0);
    *rounding = (struct input_rounding){
        .type = text_is(json_string(inputs, "type"), "float") ? INPUT_E4M3 : INPUT_INT8,
        .is_static = !json_flag(inputs, "dynamic", false),
        .is_symmetric = json_flag(inputs, "symmetric", true),
        .group = group > 0 ? (size_t)group : layer->cols,
    };
    if (json_integer(inputs, "num_bits", 8) != 8)
        return dialect_refuse(&describer->checkpoint->dialect, "activations of other than 8 bits",
                              describer->err);
    return rounding->is_static ? read_static_grid(describer, layer, rounding) : 0;
}

int activations_describe(struct input_rounding *roundings, const struct layer_set *layers,
                         const struct checkpoint *checkpoint, struct reader *reader,
                         struct error *err)
{
    struct describer describer = { .checkpoint = checkpoint, .reader = reader, .err = err };
    int status = checkpoint->dialect.has_int8 ? collect_targets(&describer) : 0;

    for (size_t i = 0; i < layers->all.count && !status && checkpoint->dialect.has_int8; i++)
        if (layers->all.items[i].tensor->scale && layers->all.items[i].role != ROLE_EMBEDDING)
            status = describe(&describer, &layers->all.items[i], &roundings[i]);
    for (size_t i = 0; i < describer.targets.count; i++)
        pattern_free(describer.targets.items[i].pattern);
    free(describer.targets.items);
    arena_free(&describer.arena);
    return status;
}

static struct affine dynamic_grid(const struct input_rounding *rounding, struct range range)
{
    if (rounding->type == INPUT_E4M3)
        return (struct affine){ fmaxf(range_magnitude(range) / E4M3_LARGEST, FLT_MIN), 0 };
    return rounding->is_symmetric ? symmetric_grid(range) : asymmetric_grid(range);
}

void activations_round(const struct input_rounding *rounding, float *x, size_t n)
{
    for (size_t at = 0; at < n && rounding->type != INPUT_FLOAT; at += rounding->group) {
        size_t count = MIN(rounding->group, n - at);
        struct affine grid = rounding->is_static
                                 ? rounding->grid
                                 : dynamic_grid(rounding, range_of(x + at, NULL, count));
        if (rounding->type == INPUT_INT8)
            round_to_int8(x + at, count, grid);
        else
            round_to_e4m3(x + at, count, grid.scale);
    }
}

bool same_rounding(const struct input_rounding *a, const struct input_rounding *b)
{
    return a->type == b->type && a->is_static == b->is_static &&
           a->is_symmetric == b->is_symmetric && a->group == b->group &&
           a->grid.scale == b->grid.scale && a->grid.zero_point == b->grid.zero_point;
}
