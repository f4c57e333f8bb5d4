#include "tests/support/ascend.h"

#include <math.h>
#include <string.h>
#include <sys/stat.h>

#define INPUT_SCALE 0.046875
#define INPUT_OFFSET (-9)

const char *module_of(const struct tensor *tensor)
{
    return text("%.*s", (int)(strrchr(tensor->name, '.') - tensor->name), tensor->name);
}

struct tensor *part_of(const struct model *model, const char *module, const char *leaf)
{
    return get_tensor(model, text("%s.%s", module, leaf));
}

struct model *of_family(struct model *model, const char *model_type)
{
    set_config(model, "/model_type", text("'%s'", model_type));
    return model;
}

struct model *as_qwen2(struct model *llama)
{
    set_config(llama, "/model_type", "'qwen2'");
    set_config(llama, "/architectures", "['Qwen2ForCausalLM']");
    set_config(llama, "/transformers_version", "'4.51.0'");
    EACH_TENSOR (tensor, llama)
        if (matches("*.[qkv]_proj.weight", tensor->name))
            add_random(llama, text("%s.bias", module_of(tensor)), llama->first->dtype,
                       SHAPE(tensor->shape.dims[0]));
    return llama;
}

struct model *read_ascend(const char *folder)
{
    return read_output_named(folder, "quant_model_weights", true);
}

void drop_tensor(struct model *model, const char *name)
{
    struct tensor *dropped = get_tensor(model, name), **link = &model->first;

    while (*link != dropped)
        link = &(*link)->next;
    *link = dropped->next;
    EACH_TENSOR (tensor, model)
        model->last = tensor;
}

double row_sum(const struct tensor *codes, size_t row)
{
    size_t cols = codes->shape.dims[1];
    double sum = 0;

    for (size_t col = 0; col < cols; col++)
        sum += value_at(codes, row * cols + col);
    return sum;
}

float deq_scale_at(const struct tensor *deq_scale, size_t row)
{
    uint64_t code = load_code(deq_scale->dtype, deq_scale->data, row);

    cr_assert_eq(code >> 32, 0, "%s has high bits", deq_scale->name);
    return (float)decode(F32, code);
}

static struct tensor *add_part(struct model *model, const char *module, const char *leaf,
                               enum dtype dtype, struct shape shape)
{
    struct tensor *part = add_random(model, text("%s.%s", module, leaf), dtype, shape);

    part->is_part = true;
    fill(part, 0);
    return part;
}

static void make_static(struct model *model, const struct tensor *weight)
{
    const char *module = module_of(weight);
    size_t rows = weight->shape.dims[0];
    const struct tensor *bias = find_tensor(model, text("%s.bias", module));
    struct tensor *deq =
        add_part(model, module, "deq_scale", model->first->dtype == F16 ? I64 : F32, SHAPE(rows));
    struct tensor *quant_bias = add_part(model, module, "quant_bias", I32, SHAPE(rows));

    fill(add_part(model, module, "input_scale", F32, SHAPE(1)), INPUT_SCALE);
    fill(add_part(model, module, "input_offset", F32, SHAPE(1)), INPUT_OFFSET);
    for (size_t row = 0; row < rows; row++) {
        double product = INPUT_SCALE * value_at(weight->scale, row);
        store_code(deq->dtype, deq->data, row, encode(F32, product));
        set_value(
            quant_bias, row,
            rint((bias ? value_at(bias, row) / product : 0) - INPUT_OFFSET * row_sum(weight, row)));
    }
}

/* Scales of seven bits are exact in both dtypes, and so are their products with INPUT_SCALE in F32.
 */
static void make_codes(struct model *model, struct tensor *weight, const char *type)
{
    const char *module = module_of(weight);
    struct shape column = SHAPE(weight->shape.dims[0], 1);

    weight->dtype = I8;
    weight->encoding = (struct encoding){ I8, F32, 1, 0, "weight_scale" };
    weight->scale = add_part(model, module, "weight_scale", F32, column);
    for (size_t i = 0; i < element_count(weight->shape); i++)
        set_value(weight, i, i ? (double)random_below(&model->seed, 200) - 100 : -128);
    for (size_t row = 0; row < column.dims[0]; row++)
        set_value(weight->scale, row, ldexp((double)(64 + random_below(&model->seed, 64)), -16));
    if (matches("W8A8?(_MIX)", type))
        make_static(model, weight);
    if (matches("W8A8", type))
        drop_tensor(model, weight->scale->name);
    else
        add_part(model, module, "weight_offset", F32, column);
}

void set_type(struct foreign foreign, const char *tensor, const char *type)
{
    json_object_object_add(foreign.description, tensor, json_object_new_string(type));
}

struct foreign make_foreign(struct model *floats, const char *attention_type, const char *mlp_type)
{
    struct foreign foreign = { floats, parse_json("{'version': '1.0.0'}") };

    set_type(foreign, "model_quant_type", mlp_type);
    EACH_TENSOR (tensor, floats) {
        const char *type = matches("*attn*", tensor->name) ? attention_type : mlp_type;
        if (matches("*_proj.weight", tensor->name))
            make_codes(floats, tensor, type);
        set_type(foreign, tensor->name, matches("*_proj.!(bias)", tensor->name) ? type : "FLOAT");
    }
    return foreign;
}

void write_foreign(struct foreign foreign, const char *folder)
{
    umask(027);
    remove_tree(folder);
    write_model(foreign.model, folder);
    move_file(text("%s/model.safetensors", folder),
              text("%s/quant_model_weights.safetensors", folder));
    write_text(text("%s/" DESCRIPTION, folder), json_object_to_json_string(foreign.description));
}

json_object *expect_verdict(struct run *run, bool is_ok, const char *const *phrases)
{
    json_object *result = parse_strict_json(run->out, strlen(run->out));
    const char *messages = "";

    cr_assert(result && run->status == !is_ok, "%s: status %d:\n%s%s", run->command, run->status,
              run->out, run->err);
    cr_assert_str_eq(json_object_to_json_string(json_at(result, "/ok")), is_ok ? "true" : "false");
    cr_assert_eq(json_object_array_length(json_at(result, "/problems")) == 0, is_ok);

    json_object *list = json_at(result, is_ok ? "/warnings" : "/problems");
    for (size_t i = 0; i < json_object_array_length(list); i++)
        messages = text("%s%s\n", messages, string_at(list, text("/%zu/message", i)));
    cr_assert(phrases || !*messages, "%s warns:\n%s", run->command, messages);
    for (; phrases && *phrases; phrases++)
        expect_text(messages, *phrases);
    return result;
}
