#include "tests/support/calibration.h"

#include <stdio.h>
#include <string.h>

void write_ids(size_t samples, size_t length)
{
    FILE *file = fopen(IDS, "w");
    uint64_t seed = 1;

    require(file, IDS);
    for (size_t i = 0; i < samples * length; i++)
        fprintf(file, "%s%zu%s", i % length ? "," : "{\"input_ids\":[", random_below(&seed, 50),
                (i + 1) % length ? "" : "]}\n");
    require(fclose(file) == 0, IDS);
}

struct model *write_inputs(struct model *source)
{
    write_model(source, "src");
    write_ids(3, 40);
    return source;
}

void write_letter_tokenizer(void)
{
    const char *vocab = "'a':0";

    for (int i = 1; i < 26; i++)
        vocab = text("%s,'%c':%d", vocab, 'a' + i, i);
    write_text("src/tokenizer.json", requoted(text("{'model':{'vocab':{%s},'merges':[]}}", vocab)));
}

struct tensor *weight_of(const struct model *model, const char *module)
{
    return get_tensor(model, text("model.%s.weight", module));
}

void multiply_weight(struct model *model, const char *module, double factor)
{
    struct tensor *weight = weight_of(model, module);

    for (size_t i = 0; i < element_count(weight->shape); i++)
        set_value(weight, i, value_at(weight, i) * factor);
}

const char *stored_scheme(const struct model *output, const char *module)
{
    if (find_tensor(output, text("model.%s.weight_packed", module)))
        return "w8a16";
    if (find_tensor(output, text("model.%s.input_scale", module)))
        return "w8a8-static";
    enum dtype dtype = weight_of(output, module)->dtype;
    return dtype == I8 ? "w8a8" : dtype == E4M3 ? "fp8" : "float";
}

double number_at(json_object *root, const char *pointer)
{
    json_object *value = json_at(root, pointer);

    cr_assert(json_object_is_type(value, json_type_double) ||
                  json_object_is_type(value, json_type_int),
              "no number at %s in %s", pointer, json_object_to_json_string(root));
    return json_object_get_double(value);
}

bool same_bytes(struct bytes a, struct bytes b)
{
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}
