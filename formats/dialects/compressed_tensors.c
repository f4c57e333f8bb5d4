#include "formats/dialects/compressed_tensors.h"

#include <inttypes.h>
#include <string.h>

#include "formats/dialects/pairing.h"

enum { MAX_REGEXES = 100000 };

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

static struct claim claim_of_group(json_object *group)
{
    json_object *inputs = json_member(group, "input_activations");
    struct claim claim = { .is_listed = true };

    if (inputs)
        claim.inputs = (struct encoding){
            text_is(json_string(inputs, "type"), "float") ? CODE_E4M3 : CODE_INT8,
            .block = { 1, MAX(json_integer(inputs, "group_size", 0), 0) },
            .has_zero = !json_flag(inputs, "symmetric", true),
        };
    claim.is_static = inputs && !json_flag(inputs, "dynamic", false);
    claim.is_per_channel =
        text_is(json_string(json_member(group, "weights"), "strategy"), "channel");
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

static int read_group(struct dialect *dialect, json_object *group, struct error *err)
{
    json_object *weights = json_member(group, "weights");
    const char *strategy = json_string(weights, "strategy");
    int64_t bits = json_integer(weights, "num_bits", 8);
    int64_t group_size = json_integer(weights, "group_size", 0);

    if (bits != 8) {
        const char *format = json_string(dialect->rules, "format");
        char what[128];
        snprintf(what, sizeof what, "%" PRId64 "-bit weights (%.64s)", bits,
                 format ? format : "no format");
        return dialect_refuse(dialect, what, err);
    }
    if (json_integer(json_member(group, "input_activations"), "num_bits", 8) != 8)
        return dialect_refuse(dialect, "activations of other than 8 bits", err);
    if (add_selectors(dialect, json_member(group, "targets"), claim_of_group(group), err))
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

/* A packed row is padded to whole words; weight_shape has the true width. */
static int unpack_shape(struct pairing *pairing, struct tensor *tensor)
{
    const struct stored_tensor *data = tensor->data;
    const char *name =
        arena_copy(pairing->arena, data->name, strlen(data->name) - strlen("_packed"));
    const struct stored_tensor *stated = take_part(pairing, name, "_shape");
    uint64_t dims[2] = { 0, 0 };

    if (stated && (stated->dtype == DTYPE_I64 || stated->dtype == DTYPE_I32) &&
        shape_elements(stated->shape) == 2)
        for (size_t i = 0, width = dtype_bytes(stated->dtype); i < 2; i++)
            if (input_read(stated->file, stated->offset + i * width, &dims[i], width, pairing->err))
                return -1;
    if (data->shape.rank != 2 || dims[0] != tensor->rows || divide_up(dims[1], 4) != tensor->cols)
        return unsupported_tensor(pairing, data, NOT_PACKED_AS_INT8);
    if (shards_find(pairing->shards, name, ""))
        return unsupported_tensor(pairing, data, "is also stored unpacked");
    tensor->name = name;
    tensor->shape = shape_make(pairing->arena, 2, dims);
    tensor->cols = dims[1];
    tensor->storage = STORAGE_INT8_IN_I32;
    return 0;
}

/* Each word has the zero points of four rows. */
static bool packed_zero_point_fits(const struct tensor *tensor)
{
    struct shape scale = tensor->scale->shape;

    if (scale.rank != 2 || scale.dims[0] != tensor->rows)
        return false;
    uint64_t dims[] = { divide_up(tensor->rows, 4), scale.dims[1] };
    return shape_equal(tensor->zero_point->shape, (struct shape){ 2, dims });
}

static int pair(struct pairing *pairing, struct tensor *tensor)
{
    bool is_packed = ends_with(tensor->name, ".weight_packed") && tensor->data->dtype == DTYPE_I32;
    int is_coded = is_packed ? true : holds_byte_codes(pairing, tensor->data);

    if (is_coded <= 0)
        return is_coded;
    if ((is_packed && unpack_shape(pairing, tensor)) || take_scale(pairing, tensor) ||
        finish_byte_codes(pairing, tensor, true))
        return -1;
    if (is_packed && tensor->zero_point && !packed_zero_point_fits(tensor))
        return unsupported_tensor(pairing, tensor->zero_point, UNKNOWN_ZERO_POINT);
    return 0;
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
    return is_weight_only(scheme) ? "pack-quantized" : "int-quantized";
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
        format = "mixed-precision";
    }
    json_set_string(rules, "format", format);
    return targets;
}
