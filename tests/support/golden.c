#include "tests/support/golden.h"

#include <string.h>

/* As in record.py: the first row that matches counts. All values are exact in BF16. */
static const struct draw {
    const char *glob;
    double middle, step;
    bool takes_offset;
} draws[] = {
    { "*.linear_attn.norm.weight", 1, 1.0 / 128, false },
    { "*norm*.weight", 1, 1.0 / 128, true },
    { "*scale", 1, 1.0 / 128, false },
    { "*.layer_scalar", 1, 1.0 / 128, false },
    { "*.A_log", -2, 1.0 / 32, false },
    { "*.sinks", 1, 1.0 / 32, false },
    { "*e_score_correction_bias", 0, 1.0 / 1024, false },
    { "*", 0, 1.0 / 256, false },
};

json_object *read_record(const char *name)
{
    return read_json(text(GOLDEN_PATH "/%s.json", name));
}

/* Norms that multiply by 1 + weight have their weights drawn 1 lower. */
static double norm_offset_of(const struct model *model)
{
    const char *type = string_at(model->config, "/model_type");

    return matches("qwen3_5*", type) || matches("qwen3_next", type) || matches("gemma3*", type);
}

static void draw_experts(struct model *model, const char *name, struct shape shape)
{
    enum { HASHED_EXPERTS = 8 };
    struct tensor *tensor = add_hole(model, name, I64, shape);

    tensor->data = zeroed(tensor_bytes(tensor));
    for (size_t i = 0, count = element_count(shape); i < count; i++)
        set_value(tensor, i, (double)random_below(&model->seed, HASHED_EXPERTS));
}

static void draw_tensor(struct model *model, const char *name, struct shape shape)
{
    struct tensor *tensor = add_hole(model, name, BF16, shape);
    const struct draw *draw = draws;

    while (!matches(draw->glob, name))
        draw++;
    double middle = draw->middle - (draw->takes_offset ? norm_offset_of(model) : 0);
    tensor->data = zeroed(tensor_bytes(tensor));
    for (size_t i = 0, count = element_count(shape); i < count; i++)
        set_value(tensor, i, middle + draw->step * ((double)random_below(&model->seed, 129) - 64));
}

static struct shape shape_of(json_object *dims)
{
    struct shape shape = { .rank = (int)json_object_array_length(dims) };

    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = count_at(dims, text("/%d", i));
    return shape;
}

/* `entry` is the shape, and then a list of numbers for each #. The last # counts fastest. */
static void draw_tensors(struct model *model, const char *pattern, json_object *entry)
{
    size_t lists = json_object_array_length(entry) - 1, count = 1;

    for (size_t list = 1; list <= lists; list++)
        count *= json_object_array_length(json_object_array_get_idx(entry, list));
    for (size_t i = 0; i < count; i++) {
        const char *name = pattern;
        for (size_t list = lists, rest = i; list > 0; list--) {
            json_object *numbers = json_object_array_get_idx(entry, list);
            size_t length = json_object_array_length(numbers);
            size_t number = count_at(numbers, text("/%zu", rest % length));
            const char *mark = strrchr(name, '#');
            name = text("%.*s%zu%s", (int)(mark - name), name, number, mark + 1);
            rest /= length;
        }
        struct shape shape = shape_of(json_at(entry, "/0"));
        if (matches("*.tid2eid", name))
            draw_experts(model, name, shape);
        else
            draw_tensor(model, name, shape);
    }
}

struct model *model_of_record(json_object *record)
{
    struct model *model = new_model(NULL);
    json_object *tensors = json_at(record, "/tensors");

    model->config = json_at(record, "/config");
    model->seed = count_at(record, "/seed");
    json_object_object_foreach (tensors, pattern, entry)
        draw_tensors(model, pattern, entry);
    return model;
}
