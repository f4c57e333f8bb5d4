#include "formats/compressed_tensors.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"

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
    bool is_fp8 = text_is(json_string(inputs, "type"), "float");
    bool is_static = inputs && !json_flag(inputs, "dynamic", false);

    return (struct claim){
        .is_listed = true,
        .scheme = is_fp8 ? scheme_with(CODE_E4M3, CODE_E4M3, false)
                         : scheme_with(CODE_INT8, inputs ? CODE_INT8 : CODE_FLOAT, is_static),
        .is_per_channel =
            text_is(json_string(json_member(group, "weights"), "strategy"), "channel"),
        .is_static = is_static,
        .is_asymmetric = !json_flag(inputs, "symmetric", true),
        .input_group = MAX(json_integer(inputs, "group_size", 0), 0),
    };
}

/* `ignore` comes first among the selectors, and wins. Of the targets, the name itself beats a
 * regex, and a regex beats the class. */
struct claim compressed_tensors_claim(const struct dialect *dialect, const char *module)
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
    return by_name ? *by_name : by_class ? *by_class : (struct claim){ 0 };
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

int compressed_tensors_read(struct dialect *dialect, struct error *err)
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

static void describe_values(json_object *group, const char *key, const struct scheme *scheme,
                            const char *strategy, bool is_symmetric)
{
    json_object *values = json_set_object(group, key);

    json_set_integer(values, "num_bits", 8);
    json_set_string(values, "type", has_codes(scheme, CODE_E4M3) ? "float" : "int");
    json_set_flag(values, "symmetric", is_symmetric);
    json_set_string(values, "strategy", strategy);
    json_set_flag(values, "dynamic", text_is(strategy, "token"));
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
    const char *format = has_codes(scheme, CODE_E4M3) ? "float-quantized"
                         : is_weight_only(scheme)     ? "pack-quantized"
                                                      : "int-quantized";
    const char *so_far = json_string(rules, "format");
    char name[32];

    snprintf(name, sizeof name, "group_%d", json_object_object_length(groups));
    json_object *group = json_set_object(groups, name), *targets = json_set_array(group, "targets");
    describe_values(group, "weights", scheme, "channel", true);
    if (is_weight_only(scheme))
        json_object_object_add(group, "input_activations", NULL);
    else if (is_static(scheme))
        describe_values(group, "input_activations", scheme, "tensor", !has_zero_points);
    else
        describe_values(group, "input_activations", scheme, "token", true);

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
