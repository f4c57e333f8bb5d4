/* AWQ and GPTQ. A linear [N, K] with G groups has qweight, scales [G, N] and qzeros
 * [G, N * bits / 32]. AWQ's qweight is [K, N / 8], and GPTQ's [K * bits / 32, N]. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "formats/dialects/packed.h"
#include "formats/hub/staging.h"

static const struct packing awq = { "AWQ INT4", 4, ORDER_AWQ, .reading = READ_OFFSET };

/* By version, and then by width. */
static const struct packing gptq[2][2] = {
    { { "GPTQ INT4", 4, ORDER_GPTQ, READ_OFFSET, 1 },
      { "GPTQ INT8", 8, ORDER_GPTQ, READ_OFFSET, 1 } },
    { { "GPTQ v2 INT4", 4, ORDER_GPTQ, READ_OFFSET, 0 },
      { "GPTQ v2 INT8", 8, ORDER_GPTQ, READ_OFFSET, 0 } },
};

/* ---- The configs ---- */

/* Several settings have had two names. */
static const char *key_in(json_object *rules, const char *key, const char *other)
{
    return json_member(rules, key) || !json_member(rules, other) ? key : other;
}

static bool is_word(json_object *rules, const char *key, const char *word)
{
    const char *value = json_string(rules, key);

    return value && strcasecmp(value, word) == 0;
}

/* A size of -1 stands for a whole row. */
static int read_group_size(struct dialect *dialect, json_object *rules, struct error *err)
{
    const char *key = key_in(rules, "group_size", "q_group_size");
    int64_t size = json_integer(rules, key, 0);

    if (size < -1 || size == 0)
        return dialect_refuse_setting(dialect, rules, key, err);
    return dialect_add_block(dialect, 1, size < 0 ? UINT64_MAX : (uint64_t)size, err);
}

static int read_awq(struct dialect *dialect, struct error *err)
{
    json_object *rules = dialect->rules;
    const char *bits = key_in(rules, "bits", "w_bit");

    dialect->scheme = NULL;
    dialect->has_packed_codes = true;
    if (json_integer(rules, bits, 0) != 4)
        return dialect_refuse_setting(dialect, rules, bits, err);
    for (const char *const *key = LIST("version", "format", "checkpoint_format"); *key; key++)
        if (json_member(rules, *key) && !is_word(rules, *key, "gemm"))
            return dialect_refuse_setting(dialect, rules, *key, err);
    if (is_word(rules, "backend", "llm-awq"))
        return dialect_refuse_setting(dialect, rules, "backend", err);
    return read_group_size(dialect, rules, err);
}

static const char *gptq_format_key(json_object *rules)
{
    return key_in(rules, "checkpoint_format", "format");
}

static int check_gptq_bits(struct dialect *dialect, json_object *rules, struct error *err)
{
    int64_t bits = json_integer(rules, "bits", 0);

    return bits == 4 || bits == 8 ? 0 : dialect_refuse_setting(dialect, rules, "bits", err);
}

static int read_gptq(struct dialect *dialect, struct error *err)
{
    json_object *rules = dialect->rules;
    const char *format = gptq_format_key(rules);

    dialect->scheme = NULL;
    dialect->has_packed_codes = true;
    if (json_member(rules, format) && !is_word(rules, format, "gptq") &&
        !is_word(rules, format, "gptq_v2"))
        return dialect_refuse_setting(dialect, rules, format, err);
    if (json_flag(rules, "is_marlin_format", false))
        return dialect_refuse_setting(dialect, rules, "is_marlin_format", err);
    if (json_member(rules, "rotation"))
        return dialect_refuse_setting(dialect, rules, "rotation", err);
    if (check_gptq_bits(dialect, rules, err) || read_group_size(dialect, rules, err))
        return -1;

    /* These give some linears other settings. The shapes tell which. */
    for (struct lh_entry *at = json_members(json_member(rules, "dynamic")); at; at = at->next) {
        json_object *own = lh_entry_v(at);
        if ((json_member(own, "bits") && check_gptq_bits(dialect, own, err)) ||
            (json_member(own, "group_size") && read_group_size(dialect, own, err)))
            return -1;
    }
    return 0;
}

/* ---- The tensors ---- */

/* Takes the config's group size that gives as many groups as there are scales. */
static int fit_groups(const struct pairing *pairing, struct tensor *tensor)
{
    const struct dialect *dialect = pairing->dialect;
    const struct stored_tensor *scale = tensor->scale;
    uint64_t found = 0;

    for (size_t i = 0; i < dialect->block_count && scale->shape.rank; i++) {
        uint64_t width = MIN(dialect->blocks[i].cols, tensor->cols);
        if (divide_up(tensor->cols, width) != scale->shape.dims[0])
            continue;
        if (found && found != width)
            return unsupported_tensor(pairing, scale, "fits several of the config's group sizes");
        found = width;
    }
    set_groups(tensor, found ? found : dialect->blocks[0].cols);
    if (tensor->cols > MAX_TRANSPOSED_COLS || tensor->grid.cols > MAX_ROW_GROUPS)
        return refuse(
            pairing->err, "%s: %s is over the limit of %d inputs or %d groups; " DECODE_REMEDY,
            tensor->data->file->path, tensor->data->name, MAX_TRANSPOSED_COLS, MAX_ROW_GROUPS);
    return check_part_shape(pairing, tensor, scale,
                            SHAPE(pairing->arena, tensor->grid.cols, tensor->rows));
}

static int take_scales(struct pairing *pairing, struct tensor *tensor, const char *stem)
{
    tensor->scale = need_part(pairing, tensor, stem, ".scales");
    if (!tensor->scale)
        return -1;
    if (!is_plain_float(tensor->scale->dtype))
        return unsupported_tensor(pairing, tensor->scale, "is a scale of an unknown dtype");
    return fit_groups(pairing, tensor);
}

static int take_zero_points(struct pairing *pairing, struct tensor *tensor, const char *stem)
{
    uint64_t per_word = 32 / tensor->packing->bits;

    tensor->zero_point = need_part(pairing, tensor, stem, ".qzeros");
    if (!tensor->zero_point)
        return -1;
    if (tensor->zero_point->dtype != DTYPE_I32 || tensor->rows % per_word)
        return unsupported_tensor(pairing, tensor->zero_point, UNKNOWN_ZERO_POINT);
    return check_part_shape(pairing, tensor, tensor->zero_point,
                            SHAPE(pairing->arena, tensor->grid.cols, tensor->rows / per_word));
}

/* The module's name, or NULL after refusing the qweight. */
static const char *module_of_qweight(struct pairing *pairing, const struct stored_tensor *data)
{
    if (data->dtype == DTYPE_I32 && data->shape.rank == 2)
        return arena_copy(pairing->arena, data->name, strlen(data->name) - strlen(".qweight"));
    unsupported_tensor(pairing, data, "is not a matrix of I32 words");
    return NULL;
}

/* Such as the `scales` by which AutoAWQ divides an activation function's output. */
static int pair_other(struct pairing *pairing, struct tensor *tensor)
{
    const char *name = tensor->name, *leaf = last_part(name, '.');

    if (leaf == name || !text_is(leaf, "scales"))
        return pair_usually(pairing, tensor);
    if (shards_find(pairing->shards, arena_copy(pairing->arena, name, leaf - name), "qweight"))
        return 0;
    return unsupported_tensor(pairing, tensor->data, "has no qweight beside it");
}

static int pair_awq(struct pairing *pairing, struct tensor *tensor)
{
    if (!ends_with(tensor->name, ".qweight"))
        return pair_other(pairing, tensor);
    const char *stem = module_of_qweight(pairing, tensor->data);

    if (!stem || make_packed(pairing, tensor, &awq, stem, 8 * tensor->cols, tensor->rows) ||
        take_scales(pairing, tensor, stem))
        return -1;
    if (!json_flag(pairing->dialect->rules, "zero_point", true) &&
        !shards_find(pairing->shards, stem, ".qzeros"))
        return 0;
    return take_zero_points(pairing, tensor, stem);
}

static bool has_8_bits(const struct pairing *pairing, const struct tensor *qweight,
                       const char *stem)
{
    json_object *rules = pairing->dialect->rules;
    const struct stored_tensor *zeros = shards_find(pairing->shards, stem, ".qzeros");

    if (json_members(json_member(rules, "dynamic")) && zeros && zeros->shape.rank == 2)
        return zeros->shape.dims[1] == qweight->cols / 4;
    return json_integer(rules, "bits", 0) == 8;
}

/* AutoGPTQ gives a bias of zeros to each linear that had none, and loaders of float models have no
 * place for that. */
static int drop_added_bias(struct pairing *pairing, const char *stem)
{
    const struct stored_tensor *bias = shards_find(pairing->shards, stem, ".bias");
    int is_added =
        bias && !pairing->dialect->may_have_zero_biases ? is_all_zeros(bias, pairing->err) : false;

    if (is_added > 0)
        take_part(pairing, stem, ".bias");
    return is_added < 0 ? -1 : 0;
}

/* A model on the hub may have too many group indexes to fetch each. */
static bool assume_plain_groups(const struct tensor *tensor, const struct stored_tensor *index)
{
    if (!index->file->remote || index->dtype != DTYPE_I32 || index->shape.rank != 1 ||
        shape_elements(index->shape) != tensor->cols)
        return false;
    int32_t *groups = allocate(tensor->cols, sizeof *groups);

    for (uint64_t col = 0; col < tensor->cols; col++)
        groups[col] = (int32_t)(col / tensor->grid.block.cols);
    bool is_assumed = staging_assume(index->file, index->offset, groups, index->size);

    free(groups);
    return is_assumed;
}

static int pair_gptq(struct pairing *pairing, struct tensor *tensor)
{
    json_object *rules = pairing->dialect->rules;

    if (!ends_with(tensor->name, ".qweight"))
        return pair_other(pairing, tensor);
    const char *stem = module_of_qweight(pairing, tensor->data);
    if (!stem)
        return -1;
    bool is_v2 = is_word(rules, gptq_format_key(rules), "gptq_v2");
    const struct packing *packing = &gptq[is_v2][has_8_bits(pairing, tensor, stem)];

    if (make_packed(pairing, tensor, packing, stem, tensor->cols,
                    tensor->rows * (32 / packing->bits)) ||
        take_scales(pairing, tensor, stem) || take_zero_points(pairing, tensor, stem) ||
        drop_added_bias(pairing, stem))
        return -1;
    if (!json_flag(rules, "desc_act", false) && !shards_find(pairing->shards, stem, ".g_idx"))
        return 0;
    const struct stored_tensor *index = need_part(pairing, tensor, stem, ".g_idx");

    if (index && !json_flag(rules, "desc_act", false) && assume_plain_groups(tensor, index))
        return 0;
    return index ? take_group_index(pairing, tensor, index) : -1;
}

const struct dialect_kind awq_dialect = { "awq", read_awq, pair_awq,
                                          .description = "quant_config.json" };
const struct dialect_kind gptq_dialect = { "gptq", read_gptq, pair_gptq,
                                           .description = "quantize_config.json" };
