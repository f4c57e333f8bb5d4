#include "formats/dialects/compressed_tensors.h"

#include <inttypes.h>
#include <string.h>

#include "formats/dialects/fp4.h"
#include "formats/dialects/packed.h"
#include "formats/dialects/scale_grid.h"
#include "formats/hub/staging.h"

enum { MAX_REGEXES = 100000 };

const struct packing compressed_tensors_int4 = { "INT4", 4, ORDER_ROWS, .reading = READ_OFFSET };
static const struct packing int_in_bytes = { "unpacked integers", 8, ORDER_ROWS,
                                             .reading = READ_SIGNED };
static const struct packing reordered_int8 = { "INT8", 8, ORDER_ROWS, .reading = READ_OFFSET };

static int add_regex(struct dialect *dialect, const char *regex, struct claim claim,
                     struct error *err)
{
    if (dialect->selectors.count == MAX_REGEXES)
        return refuse(err, "%s: over the limit of %d regexes", dialect->path, MAX_REGEXES);
    /* Python's re.match() anchors the start alone. */
    struct pattern *pattern =
        pattern_compile(arena_printf(&dialect->arena, "re:(?:%s).*", regex), err);
    if (!pattern)
        return refuse(err, "%s: that pattern is from its quantization_config", dialect->path);
    array_push(&dialect->selectors, (struct selector){ pattern, claim });
    return 0;
}

static int add_selectors(struct dialect *dialect, json_object *entries, struct claim claim,
                         struct error *err)
{
    const struct claim *kept = arena_copy(&dialect->arena, &claim, sizeof claim);

    for (size_t i = 0; i < json_length(entries); i++) {
        const char *text = json_text(json_object_array_get_idx(entries, i));
        if (text && !starts_with(text, "re:"))
            table_add(&dialect->named, text, kept);
        else if (text && add_regex(dialect, text + strlen("re:"), claim, err))
            return -1;
    }
    return 0;
}

/* The servers read this config with pydantic, which takes 4.0 and "4" for 4. So does json-c. */
static int64_t integer_in(json_object *values, const char *key, int64_t otherwise)
{
    json_object *value = json_member(values, key);

    return value ? json_object_get_int64(value) : otherwise;
}

static int64_t bits_of(json_object *values)
{
    return integer_in(values, "num_bits", 8);
}

static bool has_group_index(json_object *weights)
{
    const char *order = json_string(weights, "actorder");

    return json_flag(weights, "actorder", false) || text_is(order, "group") ||
           text_is(order, "dynamic");
}

/* The scheme of a group that we write too, or NULL. */
static const struct scheme *int4_scheme(json_object *rules, json_object *group, struct claim claim)
{
    json_object *weights = json_member(group, "weights");
    const char *format = json_string(json_member(group, "format") ? group : rules, "format");

    if (!text_is(format, "pack-quantized") || !text_is(json_string(weights, "type"), "int") ||
        claim.has_zero_points || claim.has_group_index)
        return NULL;
    if (!json_member(group, "input_activations"))
        return scheme_in_groups((uint64_t)integer_in(weights, "group_size", 0));
    bool is_per_token = claim.inputs.code == CODE_INT8 && !claim.inputs.block.cols &&
                        !claim.inputs.has_zero && !claim.is_static;
    return claim.is_per_channel && is_per_token ? scheme_with(CODE_INT4, CODE_INT8, false) : NULL;
}

static struct claim claim_of_group(json_object *rules, json_object *group)
{
    json_object *weights = json_member(group, "weights"),
                *inputs = json_member(group, "input_activations");
    struct claim claim = { .is_listed = true,
                           .is_packed = bits_of(weights) == 4 || has_group_index(weights),
                           .has_zero_points = !json_flag(weights, "symmetric", true),
                           .has_group_index = has_group_index(weights) };

    if (bits_of(inputs) != 8)
        inputs = NULL;
    if (inputs)
        claim.inputs = (struct encoding){
            text_is(json_string(inputs, "type"), "float") ? CODE_E4M3 : CODE_INT8,
            .block = { 1, MAX(integer_in(inputs, "group_size", 0), 0) },
            .has_zero = !json_flag(inputs, "symmetric", true),
        };
    claim.is_static = inputs && !json_flag(inputs, "dynamic", false);
    claim.is_per_channel = text_is(json_string(weights, "strategy"), "channel");
    claim.scheme = claim.is_packed ? int4_scheme(rules, group, claim) : NULL;
    claim.is_read_only = claim.is_packed && !claim.scheme;
    if (!claim.scheme)
        claim.scheme = claim.inputs.code == CODE_E4M3
                           ? scheme_with(CODE_E4M3, CODE_E4M3, false)
                           : scheme_with(CODE_INT8, claim.inputs.code, claim.is_static);
    return claim;
}

/* `ignore` comes first among the selectors, and wins. Of the targets, the name itself beats a
 * regex, and a regex beats the class. */
static struct claim claim_of(const struct dialect *dialect, const char *module)
{
    const struct claim *by_name = table_get(&dialect->named, module);
    const struct claim *by_class = table_get(&dialect->named, "Linear");

    if (by_name && !by_name->scheme)
        return *by_name;
    for (size_t i = 0; i < dialect->selectors.count; i++) {
        const struct selector *selector = &dialect->selectors.items[i];
        if (by_name && selector->claim.scheme)
            break;
        if (pattern_matches(selector->pattern, module))
            return selector->claim;
    }
    if (by_name)
        return *by_name;
    return by_class ? *by_class : (struct claim){ 0 };
}

/* `values` describes inputs of 4 bits. */
static const char *narrow_name(json_object *values)
{
    if (!text_is(json_string(values, "type"), "float"))
        return "INT4";
    return integer_in(values, "group_size", 0) == 16 ? "NVFP4" : "MXFP4";
}

static int read_group(struct dialect *dialect, json_object *group, struct error *err)
{
    json_object *weights = json_member(group, "weights"),
                *inputs = json_member(group, "input_activations");
    const char *strategy = json_string(weights, "strategy");
    int64_t group_size = integer_in(weights, "group_size", 0);
    struct claim claim = claim_of_group(dialect->rules, group);

    if (bits_of(weights) != 4 && bits_of(weights) != 8)
        return dialect_refuse(
            dialect, arena_printf(&dialect->arena, "%" PRId64 "-bit weights", bits_of(weights)),
            err);
    if (bits_of(inputs) == 4 && bits_of(weights) == 4)
        dialect->narrow_inputs = narrow_name(inputs);
    else if (bits_of(inputs) != 8)
        return dialect_refuse(dialect, "activations of other than 8 bits", err);
    dialect->has_packed_codes |= claim.is_packed;
    if (add_selectors(dialect, json_member(group, "targets"), claim, err))
        return -1;
    if (text_is(strategy, "block"))
        return dialect_add_block_from(dialect, weights, "block_structure", err);
    return group_size > 0 ? dialect_add_block(dialect, 1, group_size, err) : 0;
}

static int read_rules(struct dialect *dialect, struct error *err)
{
    json_object *rules = dialect->rules, *groups = json_member(rules, "config_groups");
    const char *sparsity = json_string(json_member(rules, "sparsity_config"), "format");

    /* Weights that expect a rotation at run time mean nothing without it. */
    if (json_member(json_member(rules, "transform_config"), "config_groups"))
        return dialect_refuse(dialect, "a transform_config", err);
    if (text_is(json_string(rules, "format"), "marlin-24"))
        return dialect_refuse_setting(dialect, rules, "format", err);
    if (sparsity && !text_is(sparsity, "dense"))
        return dialect_refuse(dialect, sparsity, err);
    dialect->format = FORMAT_COMPRESSED_TENSORS;
    if (add_selectors(dialect, json_member(rules, "ignore"), (struct claim){ .is_listed = true },
                      err))
        return -1;
    for (struct lh_entry *at = json_members(groups); at; at = at->next)
        if (read_group(dialect, lh_entry_v(at), err))
            return -1;
    return 0;
}

/* Regexes are slow, and only codes with a packing need them. */
static struct claim packed_claim(const struct pairing *pairing, const char *module)
{
    return pairing->dialect->has_packed_codes ? dialect_claim(pairing->dialect, module)
                                              : (struct claim){ 0 };
}

static int read_weight_shape(struct pairing *pairing, const struct tensor *tensor,
                             const char *module, bool is_int4, uint64_t dims[2])
{
    const struct stored_tensor *stated = need_part(pairing, tensor, module, ".weight_shape");

    if (!stated)
        return -1;
    if ((stated->dtype != DTYPE_I64 && stated->dtype != DTYPE_I32) ||
        shape_elements(stated->shape) != 2)
        return unsupported_tensor(pairing, stated, "is not two integers");
    /* A model on the hub may have 70,000 experts, and no release pads their rows. */
    bool is_usual = is_int4 && strstr(module, ".experts.");
    uint64_t usual[] = { tensor->rows, 8 * tensor->cols };

    for (size_t i = 0, width = dtype_bytes(stated->dtype); i < 2; i++) {
        uint64_t offset = stated->offset + i * width;
        if (is_usual && staging_assume(stated->file, offset, &usual[i], width))
            dims[i] = usual[i];
        else if (input_read(stated->file, offset, &dims[i], width, pairing->err))
            return -1;
    }
    return 0;
}

/* A packed row is padded to whole words; weight_shape has the true width. */
static int unpack_shape(struct pairing *pairing, struct tensor *tensor, const char *module,
                        struct claim claim)
{
    const struct stored_tensor *data = tensor->data;
    uint64_t dims[2] = { 0, 0 };

    if (read_weight_shape(pairing, tensor, module, claim.is_packed && !claim.has_group_index, dims))
        return -1;
    bool has_rows = data->shape.rank == 2 && dims[0] == tensor->rows;
    bool fits_int8 = has_rows && divide_up(dims[1], 4) == tensor->cols;
    bool fits_int4 =
        has_rows && divide_up(dims[1], 8) == tensor->cols && pairing->dialect->has_packed_codes;

    if (fits_int4 && (claim.is_packed || !fits_int8))
        return make_packed(pairing, tensor, &compressed_tensors_int4, module, dims[0], dims[1]);
    if (!fits_int8 || (claim.is_packed && !claim.has_group_index))
        return unsupported_tensor(
            pairing, data, "is packed, but not as its weight_shape and the config's num_bits say");
    if (make_packed(pairing, tensor, &reordered_int8, module, dims[0], dims[1]))
        return -1;
    if (!shards_find(pairing->shards, module, ".weight_g_idx") && !claim.has_group_index) {
        tensor->storage = STORAGE_INT8_IN_I32;
        tensor->packing = NULL;
    }
    return 0;
}

/* Each word has the zero points of several rows. Early releases stored them like the scales. */
static int check_zero_points(const struct pairing *pairing, const struct tensor *tensor)
{
    const struct stored_tensor *zero = tensor->zero_point;
    struct shape scale = tensor->scale->shape;
    unsigned bits = tensor->packing ? tensor->packing->bits : 8;

    if (!zero || (tensor->packing && zero->dtype == DTYPE_I8 && shape_equal(zero->shape, scale)))
        return 0;
    if (zero->dtype == DTYPE_I32 && tensor->data->dtype == DTYPE_I32 && scale.rank == 2 &&
        scale.dims[0] == tensor->rows &&
        shape_equal(
            zero->shape,
            (struct shape){ 2, (uint64_t[]){ divide_up(tensor->rows, 32 / bits), scale.dims[1] } }))
        return 0;
    return unsupported_tensor(pairing, zero, UNKNOWN_ZERO_POINT);
}

/* For integers that have their packing. */
static int finish_packed(struct pairing *pairing, struct tensor *tensor, const char *module,
                         struct claim claim)
{
    tensor->scale = need_part(pairing, tensor, module, ".weight_scale");
    if (!tensor->scale)
        return -1;
    if (!is_plain_float(tensor->scale->dtype))
        return unsupported_tensor(pairing, tensor->scale, "is a scale of an unknown dtype");
    if (claim.has_zero_points && !need_part(pairing, tensor, module, ".weight_zero_point"))
        return -1;
    if (claim.has_group_index && !need_part(pairing, tensor, module, ".weight_g_idx"))
        return -1;
    tensor->zero_point = take_part(pairing, module, ".weight_zero_point");
    if (scale_grid_fit(tensor, pairing->dialect, pairing->err) ||
        check_zero_points(pairing, tensor))
        return -1;
    const struct stored_tensor *index = take_part(pairing, module, ".weight_g_idx");
    return index ? take_group_index(pairing, tensor, index) : 0;
}

static int pair_words(struct pairing *pairing, struct tensor *tensor, const char *module)
{
    struct claim claim = packed_claim(pairing, module);

    if (unpack_shape(pairing, tensor, module, claim))
        return -1;
    if (tensor->packing)
        return finish_packed(pairing, tensor, module, claim);
    if (take_scale(pairing, tensor) || finish_byte_codes(pairing, tensor, true))
        return -1;
    return check_zero_points(pairing, tensor);
}

static int pair_weight_packed(struct pairing *pairing, struct tensor *tensor)
{
    const struct stored_tensor *data = tensor->data;
    const char *module =
        arena_copy(pairing->arena, data->name, strlen(data->name) - strlen(".weight_packed"));

    if (data->dtype == DTYPE_I32)
        return pair_words(pairing, tensor, module);
    if (data->dtype != DTYPE_U8 || !pairing->dialect->has_packed_codes)
        return unsupported_tensor(pairing, data, "is packed, but not as the config says");
    if (shards_find(pairing->shards, module, ".weight"))
        return unsupported_tensor(pairing, data, "is also stored unpacked");
    tensor->name = arena_printf(pairing->arena, "%s.weight", module);
    tensor->scale = need_part(pairing, tensor, module, ".weight_scale");
    return tensor->scale ? pair_fp4(pairing, tensor) : -1;
}

static int pair(struct pairing *pairing, struct tensor *tensor)
{
    if (ends_with(tensor->name, ".weight_packed"))
        return pair_weight_packed(pairing, tensor);
    int is_coded = holds_byte_codes(pairing, tensor->data);

    if (is_coded <= 0)
        return is_coded;
    struct stem module = stem_of(tensor);
    struct claim claim = packed_claim(pairing, module.text);

    if (claim.is_packed && tensor->data->dtype == DTYPE_I8 && tensor->shape.rank == 2 &&
        ends_with(tensor->name, ".weight")) {
        if (make_packed(pairing, tensor, &int_in_bytes, module.text, tensor->rows, tensor->cols))
            return -1;
        return finish_packed(pairing, tensor, module.text, claim);
    }
    return take_scale(pairing, tensor) ? -1 : finish_byte_codes(pairing, tensor, true);
}

const struct dialect_kind compressed_tensors_dialect = { "compressed-tensors", read_rules, pair,
                                                         .claim = claim_of };

/* `strategy` names the encoding if it has no groups. */
static json_object *describe_values(json_object *group, const char *key, struct encoding encoding,
                                    const char *strategy)
{
    json_object *values = json_set_object(group, key);

    json_set_integer(values, "num_bits", code_traits[encoding.code].bits);
    json_set_string(values, "type", code_traits[encoding.code].is_integer ? "int" : "float");
    json_set_flag(values, "symmetric", !encoding.has_zero);
    json_set_string(values, "strategy", encoding.block.cols ? "group" : strategy);
    if (encoding.block.cols)
        json_set_integer(values, "group_size", (int64_t)encoding.block.cols);
    return values;
}

static void describe_scheme(json_object *group, struct scheme scheme, bool has_zero_points)
{
    json_set_flag(describe_values(group, "weights", scheme.weights, "channel"), "dynamic", false);
    if (is_weight_only(&scheme)) {
        json_object_object_add(group, "input_activations", NULL);
        return;
    }
    scheme.inputs.has_zero &= has_zero_points;
    json_object *inputs = describe_values(group, "input_activations", scheme.inputs,
                                          scheme.is_static ? "tensor" : "token");
    json_set_flag(inputs, "dynamic", !scheme.is_static);
}

static const char *format_for(const struct scheme *scheme)
{
    if (!code_traits[scheme->weights.code].is_integer)
        return "float-quantized";
    return is_weight_only(scheme) || is_w4a8(scheme) ? "pack-quantized" : "int-quantized";
}

json_object *compressed_tensors_begin(json_object *config)
{
    json_object *rules = json_set_object(config, "quantization_config");

    json_set_string(rules, "quant_method", "compressed-tensors");
    json_set_string(rules, "quantization_status", "compressed");
    json_set_object(rules, "config_groups");
    return rules;
}

json_object *compressed_tensors_add_group(json_object *rules, const struct scheme *scheme,
                                          bool has_zero_points)
{
    json_object *groups = json_member(rules, "config_groups");
    const char *format = format_for(scheme), *so_far = json_string(rules, "format");
    char name[32];

    snprintf(name, sizeof name, "group_%d", json_object_object_length(groups));
    json_object *group = json_set_object(groups, name), *targets = json_set_array(group, "targets");
    describe_scheme(group, *scheme, has_zero_points);

    /* Older readers refuse a format inside a group, so groups have one only where they differ. */
    if (so_far && !text_is(so_far, format)) {
        for (struct lh_entry *at = json_members(groups); at; at = at->next)
            if (!json_member(lh_entry_v(at), "format"))
                json_set_string(lh_entry_v(at), "format",
                                lh_entry_v(at) == group ? format : so_far);
        /* As Hygon's own tool writes W4A8 beside W8A8. */
        format = is_w4a8(scheme) ? format : "mixed-precision";
    }
    json_set_string(rules, "format", format);
    return targets;
}

void compressed_tensors_add_cache(json_object *rules)
{
    struct encoding cache = { .code = CODE_E4M3 };

    json_set_flag(describe_values(rules, "kv_cache_scheme", cache, "tensor"), "dynamic", false);
}
