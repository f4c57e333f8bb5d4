#include "tests/support/model.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

struct model *new_model(const char *rules)
{
    struct model *model = zeroed(sizeof *model);

    model->config = parse_json("{'model_type': 'llama', 'torch_dtype': 'bfloat16'}");
    if (rules)
        set_config(model, "/quantization_config", rules);
    return model;
}

void set_config(struct model *model, const char *pointer, const char *json)
{
    json_object *value = json_object_array_get_idx(parse_json(text("[%s]", json)), 0);
    require(json_pointer_set(&model->config, pointer, value) == 0, pointer);
}

struct tensor *add_hole(struct model *model, const char *name, enum dtype dtype, struct shape shape)
{
    struct tensor *tensor = zeroed(sizeof *tensor);

    *tensor =
        (struct tensor){ .name = name, .dtype = dtype, .shape = shape, .shard = model->shard };
    *(model->last ? &model->last->next : &model->first) = tensor;
    return model->last = tensor;
}

static uint64_t random_code(enum dtype dtype, uint64_t *seed)
{
    if (dtype == BF16 || dtype == F16 || dtype == F32)
        return encode(dtype, random_between(seed, -0.25, 0.25));
    for (;;) {
        uint64_t code = random_bits(seed) >> (64 - 8 * dtype_bytes(dtype));
        if (isfinite(decode(dtype, code)))
            return code;
    }
}

struct tensor *add_random(struct model *model, const char *name, enum dtype dtype,
                          struct shape shape)
{
    struct tensor *tensor = add_hole(model, name, dtype, shape);

    tensor->data = zeroed(tensor_bytes(tensor));
    for (size_t i = 0, count = element_count(shape); i < count; i++)
        store_code(dtype, tensor->data, i, random_code(dtype, &model->seed));
    return tensor;
}

static size_t block_count(size_t length, size_t side)
{
    return side ? (length + side - 1) / side : 1;
}

/* Scales in U8 are exponents too. */
static enum dtype scale_format(enum dtype dtype)
{
    return dtype == U8 ? E8M0 : dtype;
}

static const char *scale_name(const char *name, struct encoding encoding)
{
    if (!encoding.scale_name)
        return text("%s_scale_inv", name);
    return text("%.*s%s", (int)(strlen(name) - strlen("weight")), name, encoding.scale_name);
}

struct tensor *add_encoded(struct model *model, const char *name, struct encoding encoding,
                           struct shape shape)
{
    struct tensor *tensor = add_random(model, name, encoding.dtype, shape);

    if (!encoding.scale_dtype)
        return tensor;
    size_t *grid = &shape.dims[shape.rank - 2];
    grid[0] = block_count(grid[0], encoding.block_rows);
    grid[1] = block_count(grid[1], encoding.block_cols);
    tensor->encoding = encoding;
    tensor->scale = add_random(model, scale_name(name, encoding), encoding.scale_dtype, shape);
    tensor->scale->is_part = true;

    enum dtype format = scale_format(encoding.scale_dtype);
    for (size_t i = 0; i < element_count(shape); i++)
        store_code(format, tensor->scale->data, i,
                   encode(format, exp2(random_between(&model->seed, -13, -9))));
    return tensor;
}

struct tensor *find_tensor(const struct model *model, const char *name)
{
    EACH_TENSOR (tensor, model)
        if (strcmp(tensor->name, name) == 0)
            return tensor;
    return NULL;
}

size_t element_count(struct shape shape)
{
    size_t count = 1;

    for (int i = 0; i < shape.rank; i++)
        count *= shape.dims[i];
    return count;
}

size_t tensor_bytes(const struct tensor *tensor)
{
    return element_count(tensor->shape) * dtype_bytes(tensor->dtype);
}

double value_at(const struct tensor *tensor, size_t i)
{
    return tensor->data ? decode(tensor->dtype, load_code(tensor->dtype, tensor->data, i)) : 0;
}

void set_value(struct tensor *tensor, size_t i, double value)
{
    store_code(tensor->dtype, tensor->data, i, encode(tensor->dtype, value));
}

void fill(struct tensor *tensor, double value)
{
    for (size_t i = 0; i < element_count(tensor->shape); i++)
        set_value(tensor, i, value);
}

static size_t block_of(const struct tensor *tensor, size_t i)
{
    const size_t *dims = &tensor->shape.dims[tensor->shape.rank - 2];
    size_t height = tensor->encoding.block_rows, width = tensor->encoding.block_cols;
    size_t slab = i / dims[1] / dims[0], row = i / dims[1] % dims[0], col = i % dims[1];
    size_t grid_row = slab * block_count(dims[0], height) + (height ? row / height : 0);

    if (element_count(tensor->scale->shape) == 1)
        return 0;
    return grid_row * block_count(dims[1], width) + (width ? col / width : 0);
}

float weight_at(const struct tensor *tensor, size_t i)
{
    float value = (float)value_at(tensor, i);

    if (!tensor->scale)
        return value;
    size_t block = block_of(tensor, i);
    enum dtype format = scale_format(tensor->scale->dtype);
    if (tensor->zero_point)
        value -= (float)value_at(tensor->zero_point, block);
    return value * (float)decode(format, load_code(format, tensor->scale->data, block));
}

const char *shard_name(const struct model *model, int shard)
{
    return model->shard ? text("model-%05d-of-%05d.safetensors", shard + 1, model->shard + 1)
                        : "model.safetensors";
}

void write_raw_shard(const char *path, const char *header, size_t data_size)
{
    size_t length = strlen(header);
    char *start = text("%8s%s", "", header);

    store_code(I64, start, 0, length);
    write_file(path, start, 8 + length);
    resize_file(path, 8 + length + data_size);
}

static json_object *header_entry(const struct tensor *tensor, size_t offset)
{
    json_object *entry =
        parse_json(text("{'dtype': '%s', 'shape': [], 'data_offsets': [%zu, %zu]}",
                        dtype_name(tensor->dtype), offset, offset + tensor_bytes(tensor)));

    for (int i = 0; i < tensor->shape.rank; i++)
        json_object_array_add(json_at(entry, "/shape"),
                              json_object_new_int64((int64_t)tensor->shape.dims[i]));
    return entry;
}

/* Tensors lie in the order of adding and the header is not padded, so most are misaligned. */
static void write_shard(const struct model *model, int shard, const char *path)
{
    json_object *header = json_object_new_object();
    size_t size = 0;

    EACH_TENSOR (tensor, model)
        if (tensor->shard == shard) {
            json_object_object_add(header, tensor->name, header_entry(tensor, size));
            size += tensor_bytes(tensor);
        }
    write_raw_shard(path, json_object_to_json_string_ext(header, JSON_C_TO_STRING_PLAIN), size);

    FILE *file = fopen(path, "r+b");
    require(file && fseeko(file, -(off_t)size, SEEK_END) == 0, path);
    EACH_TENSOR (tensor, model) {
        size_t bytes = tensor->shard == shard ? tensor_bytes(tensor) : 0;
        require(tensor->data ? fwrite(tensor->data, 1, bytes, file) == bytes
                             : fseeko(file, (off_t)bytes, SEEK_CUR) == 0,
                path);
    }
    require(fclose(file) == 0, path);
}

/* Its total_size is wrong, as DeepSeek's is. */
static void write_index(const struct model *model, const char *path)
{
    json_object *index = parse_json("{'metadata': {'total_size': 1}, 'weight_map': {}}");

    EACH_TENSOR (tensor, model)
        json_object_object_add(json_at(index, "/weight_map"), tensor->name,
                               json_object_new_string(shard_name(model, tensor->shard)));
    write_text(path, json_object_to_json_string(index));
}

void write_model(const struct model *model, const char *folder)
{
    for (int shard = 0; shard <= model->shard; shard++)
        write_shard(model, shard, text("%s/%s", folder, shard_name(model, shard)));
    if (model->shard)
        write_index(model, text("%s/" INDEX_NAME, folder));
    if (model->config)
        write_text(text("%s/config.json", folder),
                   json_object_to_json_string_ext(model->config, JSON_C_TO_STRING_PRETTY));
}
