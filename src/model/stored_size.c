#include "src/model/stored_size.h"

#include <string.h>

#include "formats/dialects/compressed_tensors.h"
#include "formats/dialects/packed.h"
#include "src/model/roles.h"

/* How a quantized weight is stored. */
struct layout {
    uint64_t bits;            /* of a code; 0 if the layout is not known */
    struct scale_block block; /* that shares a scale; 0 for all rows, or all columns */
    uint64_t scale_bytes;
    bool has_zero_points;         /* of `bits` bits, one for each scale */
    uint64_t index_bytes;         /* for each column, that name its group */
    struct stored_size constants; /* beside each weight: its shape, or its input's scale */
};

static const struct layout mxfp4 = { 4, { 1, 32 }, .scale_bytes = 1 };

static uint64_t side_of(json_object *value)
{
    return (uint64_t)MAX(json_object_get_int64(value), 0);
}

static struct scale_block block_under(json_object *rules, const char *key)
{
    json_object *sides = json_member(rules, key);

    return (struct scale_block){ side_of(json_element(sides, 0)), side_of(json_element(sides, 1)) };
}

/* Of DeepSeek-V4, whose other scales are then a byte too. */
static bool has_fp4_experts(json_object *config)
{
    return text_is(json_string(config, "expert_dtype"), "fp4");
}

static struct layout fp8_layout(json_object *rules, json_object *config)
{
    bool is_static = text_is(json_string(rules, "activation_scheme"), "static");

    return (struct layout){ 8, block_under(rules, "weight_block_size"),
                            .scale_bytes = has_fp4_experts(config) ? 1 : sizeof(float),
                            .constants = { is_static, is_static * sizeof(float) } };
}

/* Only a config with one group, dynamic inputs, and one level of scales is understood. */
static struct layout compressed_tensors_layout(json_object *rules, enum dtype dtype)
{
    struct lh_entry *first = json_members(json_member(rules, "config_groups"));
    json_object *group = first && !first->next ? lh_entry_v(first) : NULL;
    json_object *weights = json_member(group, "weights");
    json_object *inputs = json_member(group, "input_activations");
    const char *strategy = json_string(weights, "strategy"), *format = json_string(rules, "format");
    bool is_packed = text_is(format, "pack-quantized");
    struct layout layout = { is_packed ? side_of(json_member(weights, "num_bits")) : 8,
                             { 1, side_of(json_member(weights, "group_size")) },
                             dtype_bytes(dtype),
                             !json_flag(weights, "symmetric", true),
                             .constants = { is_packed, is_packed * sizeof(int32_t[2]) } };

    if (!strategy || (inputs && !json_flag(inputs, "dynamic", false)) ||
        text_is(json_string(weights, "actorder"), "group") ||
        !(is_packed || text_is(format, "int-quantized") || text_is(format, "float-quantized")))
        return (struct layout){ 0 };
    if (matches_any(strategy, LIST("block", "tensor")))
        layout.block = block_under(weights, "block_structure");
    return layout;
}

static struct layout layout_of(const struct checkpoint *sketch, const struct dialect *dialect)
{
    json_object *rules = dialect->rules;

    if (text_is(dialect->name, "fp8"))
        return fp8_layout(rules, sketch->config);
    if (text_is(dialect->name, "mxfp4"))
        return mxfp4;
    if (dialect->format == FORMAT_COMPRESSED_TENSORS)
        return compressed_tensors_layout(rules, checkpoint_dtype(sketch));
    if (!matches_any(dialect->name, LIST("awq", "gptq")) ||
        json_members(json_member(rules, "dynamic")))
        return (struct layout){ 0 };
    return (struct layout){ side_of(json_member(rules, "bits")),
                            { 1, side_of(json_member(rules, "group_size")) },
                            dtype_bytes(DTYPE_F16),
                            .has_zero_points = json_flag(rules, "zero_point", true),
                            .index_bytes = text_is(dialect->name, "gptq") ? sizeof(int32_t) : 0 };
}

/* ---- Which weights have it ---- */

/* Lists of float modules may leave this component out of their names. */
static struct module_name without_wrapper(const char *name)
{
    static const char wrapper[] = "language_model.";
    const char *found = strstr(name, wrapper);
    struct module_name plain;

    snprintf(plain.text, sizeof plain.text, "%.*s%.*s", found ? (int)(found - name) : 0, name,
             MAX_NAME_BYTES, found ? found + strlen(wrapper) : name);
    return plain;
}

static void read_float_modules(struct table *listed, json_object *rules, struct arena *arena)
{
    for (const char *const *key = LIST("modules_to_not_convert", "ignored_layers"); *key; key++)
        for (size_t i = 0; i < json_length(json_member(rules, *key)); i++) {
            const char *name = json_text(json_element(json_member(rules, *key), i));
            if (name)
                table_add(listed, arena_printf(arena, "%s", without_wrapper(name).text), key);
        }
}

/* An entry names the module, one that it lies in, or the last components of either. */
static bool is_listed(const struct table *listed, const char *module)
{
    for (struct module_name name = without_wrapper(module); *name.text; name = module_of(name.text))
        for (const char *tail = name.text; tail; tail = strchr(tail, '.')) {
            tail += *tail == '.';
            if (table_get(listed, tail))
                return true;
        }
    return false;
}

/* Releases leave the rest float whether or not their configs say so. */
static bool may_be_quantized(const struct stored_tensor *tensor, const char *module)
{
    enum role role = role_of(module);

    if (stacks_experts(tensor->name, tensor->shape))
        return true;
    if (tensor->shape.rank != 2 || !ends_with(tensor->name, ".weight"))
        return false;
    if (role == ROLE_READ_AS_FLOAT)
        return matches_any(module, LIST("*.kv_b_proj", "*.indexer.wk", "*.wo_a", "*.[eh]_proj"));
    return role == ROLE_PROJECTION || role == ROLE_UNKNOWN;
}

static void add_quantized(struct stored_size *size, struct shape shape, const struct layout *layout)
{
    uint64_t rows = shape.dims[shape.rank - 2], cols = shape.dims[shape.rank - 1];
    uint64_t scales = (shape.rank == 3 ? shape.dims[0] : 1) *
                      divide_up(rows, layout->block.rows ? layout->block.rows : rows) *
                      divide_up(cols, layout->block.cols ? layout->block.cols : cols);
    uint64_t codes = shape_elements(shape) + (layout->has_zero_points ? scales : 0);

    size->tensors +=
        2 + layout->has_zero_points + (layout->index_bytes > 0) + layout->constants.tensors;
    size->bytes += divide_up(codes * layout->bits, 8) + scales * layout->scale_bytes +
                   cols * layout->index_bytes + layout->constants.bytes;
}

static bool has_symmetric_int4(const struct layout *layout, json_object *rules)
{
    return layout->bits == 4 && layout->scale_bytes > 1 && !json_flag(rules, "desc_act", false) &&
           (!layout->has_zero_points || json_flag(rules, "sym", false));
}

/* As far as a plan asks: it reads no data. */
static void mark_as_int4(struct tensor *tensor, const struct layout *layout)
{
    tensor->code = CODE_INT4;
    tensor->packing = &compressed_tensors_int4;
    tensor->scale = tensor->data;
    set_groups(tensor, layout->block.cols ? layout->block.cols : tensor->cols);
}

struct stored_size apply_stored_encoding(struct checkpoint *sketch, const struct dialect *dialect)
{
    struct stored_size size = { 0 };
    struct table listed = { 0 };
    struct arena arena = { 0 };

    if (!dialect->name)
        return (struct stored_size){ sketch->shards.tensors.count, checkpoint_bytes(sketch) };
    struct layout usual = layout_of(sketch, dialect);
    const struct layout *of_experts = has_fp4_experts(sketch->config) ? &mxfp4 : &usual;
    bool takes_only_experts = text_is(dialect->name, "mxfp4");

    read_float_modules(&listed, dialect->rules, &arena);
    for (size_t i = 0; usual.bits && i < sketch->shards.tensors.count; i++) {
        const struct stored_tensor *tensor = &sketch->shards.tensors.items[i];
        struct module_name module = module_of(tensor->name);
        bool is_expert = experts_prefix(tensor->name);
        if (may_be_quantized(tensor, module.text) && (is_expert || !takes_only_experts) &&
            !is_listed(&listed, module.text) &&
            (!dialect->format || dialect_claim(dialect, module.text).scheme)) {
            add_quantized(&size, tensor->shape, is_expert ? of_experts : &usual);
            if (has_symmetric_int4(&usual, dialect->rules) && tensor->shape.rank == 2)
                mark_as_int4(table_get(&sketch->by_name, tensor->name), &usual);
        } else {
            size.tensors++;
            size.bytes += tensor->size;
        }
    }
    table_free(&listed);
    arena_free(&arena);
    return size;
}
