#include "src/verify/rules.h"

#include <string.h>

#include "src/model/roles.h"
#include "src/target/mindie.h"

struct survey {
    struct arena arena;
    struct table groups;  /* the first member of each fused group */
    struct table parents; /* of unrecognised float layers, in a family that we do not know */
    unsigned features;
    unsigned schemes[2]; /* of other layers, and of attention */
};

void expect_part(const struct folder_view *view, const struct stored_linear *linear,
                 const char *suffix, struct shape shape, unsigned dtypes)
{
    const struct stored_tensor *part = shards_find(view->stored, linear->name, suffix);

    if (!part)
        problem(view->findings, "%s%s is missing, though the layer is described as %s" REQUANTIZE,
                linear->name, suffix, scheme_name(linear->claim.scheme));
    else if (shape.rank >= 0 && !shape_equal(part->shape, shape))
        problem(view->findings,
                "%s has shape %s, and loaders demand %s; reshape it, or quantize the model again",
                part->name, shape_text(part->shape).text, shape_text(shape).text);
    else if (!(dtypes & DTYPE_BIT(part->dtype)))
        problem(view->findings, "%s is %s, and loaders would misread that as %s" REQUANTIZE,
                part->name, dtype_name(part->dtype), dtype_name(__builtin_ctz(dtypes)));
}

/* False if the tensor is not a weight matrix. */
static bool as_linear(const struct folder_view *view, const struct stored_tensor *tensor,
                      struct arena *arena, struct stored_linear *linear)
{
    const char *leaf = last_part(tensor->name, '.');
    bool is_packed = text_is(leaf, "weight_packed");

    if (tensor->shape.rank != 2 || leaf == tensor->name || !(is_packed || text_is(leaf, "weight")))
        return false;
    linear->name = arena_copy(arena, tensor->name, leaf - 1 - tensor->name);
    linear->weight = tensor;
    linear->is_quantized = is_packed || dtype_bits(tensor->dtype) == 8;
    linear->claim = dialect_claim(view->dialect, linear->name);
    return true;
}

static void check_group(const struct folder_view *view, struct survey *survey,
                        const struct stored_linear *linear)
{
    struct member {
        const char *name;
        const struct scheme *scheme;
        bool is_reported;
    } own = { linear->name, linear->is_quantized ? linear->claim.scheme : NULL, false };
    const char *group = fused_group_of(linear->name, view->config, &survey->arena);
    struct member *first = group ? table_get(&survey->groups, group) : NULL;

    if (group && !first)
        table_add(&survey->groups, group, arena_copy(&survey->arena, &own, sizeof own));
    if (!first || first->scheme == own.scheme || first->is_reported)
        return;
    first->is_reported = true;
    /* MindIE's ATB loader alone takes a group of which part is float. */
    bool is_tolerated = view->target->engine == ENGINE_MINDIE && (!first->scheme || !own.scheme) &&
                        !experts_prefix(own.name);
    findings_add(view->findings, is_tolerated ? FINDING_DOUBT : FINDING_PROBLEM,
                 "%s is %s and %s is %s, but servers fuse them into %s; quantize the model again "
                 "with one scheme for the group",
                 first->name, scheme_name(first->scheme), own.name, scheme_name(own.scheme), group);
}

static void note_features(const struct folder_view *view, struct survey *survey,
                          const struct stored_linear *linear)
{
    const struct scheme *scheme = linear->claim.scheme;

    if (!linear->is_quantized && strstr(linear->name, ".shared_experts."))
        survey->features |= HAS_FLOAT_SHARED_EXPERTS;
    if (!linear->is_quantized || !scheme)
        return;
    /* FP8 weights need the device's support, whether or not the inputs are FP8 too. */
    if (linear->weight->dtype == DTYPE_E4M3 || linear->weight->dtype == DTYPE_E5M2)
        scheme = scheme_with(CODE_E4M3, CODE_E4M3, false);
    survey->features |=
        linear_features(scheme, experts_prefix(linear->name), is_attention(linear->name));
    survey->schemes[is_attention(linear->name)] |= BIT(scheme_number(scheme));
    if (ends_with(linear->name, ".kv_b_proj"))
        survey->features |= HAS_QUANTIZED_KV_B;
    if (scheme == DEFAULT_SCHEME && shards_find(view->stored, linear->name, ".bias"))
        survey->features |= HAS_DYNAMIC_BIAS;
    if (linear->claim.inputs.has_zero && !is_ascend_format(view->dialect->format))
        survey->features |= HAS_INPUT_ZERO_POINTS;
}

/* We cannot know which layers the servers fuse in a family that we do not know. */
static void check_neighbours(const struct folder_view *view, struct survey *survey)
{
    struct name_list beside = { 0 };

    for (size_t i = 0; i < view->stored->tensors.count && survey->parents.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        struct module_name module = module_of(tensor->name);
        if (dtype_bits(tensor->dtype) == 8 && ends_with(tensor->name, ".weight") &&
            table_get(&survey->parents, sibling_of(module.text, "", &survey->arena)))
            name_list_add(&beside, module.text);
    }
    if (beside.count)
        doubt(view->findings,
              "these are quantized beside an unrecognised float layer, and a server that fuses "
              "them will refuse the folder: %s",
              beside.text);
}

static void check_linears(const struct folder_view *view, struct survey *survey)
{
    bool is_ascend = is_ascend_format(view->dialect->format);

    struct stored_linear linear;

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (!is_ascend && stacks_experts(tensor->name, tensor->shape))
            check_compressed_tensors_stack(view, tensor);
        if (!as_linear(view, tensor, &survey->arena, &linear))
            continue;
        (is_ascend ? check_ascend_linear : check_compressed_tensors_linear)(view, &linear);
        check_group(view, survey, &linear);
        note_features(view, survey, &linear);
        if (!view->is_family_known && !linear.is_quantized && role_of(linear.name) == ROLE_UNKNOWN)
            table_add(&survey->parents, sibling_of(linear.name, "", &survey->arena), view);
    }
    check_neighbours(view, survey);
    (is_ascend ? check_ascend_folder : check_compressed_tensors_folder)(view);
}

static void check_stacks(const struct folder_view *view)
{
    bool must_be_split =
        view->target->engine == ENGINE_MINDIE && mindie_needs_split_experts(view->config);
    struct name_list stacks = { 0 }, quantized = { 0 };

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (!stacks_experts(tensor->name, tensor->shape))
            continue;
        name_list_add(&stacks, tensor->name);
        if (!is_plain_float(tensor->dtype))
            name_list_add(&quantized, tensor->name);
    }
    if (must_be_split && stacks.count)
        problem(view->findings,
                "MindIE needs a tensor for each expert, and these stack them: %s; use `requant "
                "convert --engine mindie`, which splits transformers' usual layout",
                stacks.text);
    if (quantized.count)
        unchecked(view->findings, "whether the description fits these stacks of experts: %s",
                  quantized.text);
}

/* Loaders would cast the codes to floats, and never apply their scales. */
static void check_undescribed(const struct folder_view *view)
{
    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (!ends_with(tensor->name, ".weight") || dtype_bits(tensor->dtype) != 8)
            continue;
        problem(view->findings,
                "%s is %s, but nothing says that the model is quantized; restore config.json's "
                "quantization_config or the Ascend description, or for FP8 run `requant convert`",
                tensor->name, dtype_name(tensor->dtype));
        return;
    }
}

unsigned check_rules(const struct folder_view *view)
{
    enum format format = view->dialect->format;
    struct survey survey = { .features = model_features(view->config, config_dtype(view->config)) };
    struct target serving = target_serving(*view->target, view->config);

    if (format)
        check_linears(view, &survey);
    else if (view->dialect->name)
        survey.features |= linear_features(view->dialect->scheme, false, false);
    else
        check_undescribed(view);
    check_stacks(view);
    if (serving.engine == ENGINE_MINDIE && view->config && format != FORMAT_COMPRESSED_TENSORS)
        check_mindie_config(view, survey.schemes);
    /* Whichever server takes an Ascend folder, it is one on Ascend. */
    if (!serving.engine && is_ascend_format(format) && (survey.features & HAS_QUANTIZED_KV_B))
        problem(view->findings, "kv_b_proj is quantized, and Ascend servers need it in float; "
                                "quantize the model again without it");
    target_check(&serving, (struct folder_traits){ view->config, format, survey.features },
                 view->findings);
    table_free(&survey.parents);
    table_free(&survey.groups);
    arena_free(&survey.arena);
    return survey.features;
}
