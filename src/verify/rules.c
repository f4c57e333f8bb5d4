#include "src/verify/rules.h"

#include <string.h>

#include "src/source/roles.h"
#include "src/target/mindie.h"

struct survey {
    struct arena arena;
    struct table groups;  /* the first member of each fused group */
    struct table parents; /* of unrecognised float layers, in a family that we do not know */
    unsigned features;
    unsigned schemes[2]; /* of other layers, and of attention */
};

void expect_part(const struct folder_view *view, const struct stored_layer *layer,
                 const char *suffix, struct shape shape, unsigned dtypes)
{
    const struct stored_tensor *part = shards_find(view->stored, layer->name, suffix);

    if (!part)
        problem(view->findings, "%s%s is missing, though the layer is described as %s" REQUANTIZE,
                layer->name, suffix, scheme_names[layer->claim.scheme]);
    else if (shape.rank >= 0 && !shape_equal(part->shape, shape))
        problem(view->findings,
                "%s has shape %s, and loaders demand %s; reshape it, or quantize the model again",
                part->name, shape_text(part->shape).text, shape_text(shape).text);
    else if (!(dtypes & DTYPE_BIT(part->dtype)))
        problem(view->findings, "%s is %s, and loaders would misread that as %s" REQUANTIZE,
                part->name, dtype_name(part->dtype), dtype_name(__builtin_ctz(dtypes)));
}

/* False if the tensor is not a weight matrix. */
static bool as_layer(const struct folder_view *view, const struct stored_tensor *tensor,
                     struct arena *arena, struct stored_layer *layer)
{
    const char *leaf = last_part(tensor->name, '.');
    bool is_packed = text_is(leaf, "weight_packed");

    if (tensor->shape.rank != 2 || leaf == tensor->name || !(is_packed || text_is(leaf, "weight")))
        return false;
    layer->name = arena_copy(arena, tensor->name, leaf - 1 - tensor->name);
    layer->weight = tensor;
    layer->is_quantized = is_packed || dtype_bits(tensor->dtype) == 8;
    layer->claim = dialect_claim(view->dialect, layer->name);
    return true;
}

static void check_group(const struct folder_view *view, struct survey *survey,
                        const struct stored_layer *layer)
{
    struct member {
        const char *name;
        enum scheme scheme;
        bool is_reported;
    } own = { layer->name, layer->is_quantized ? layer->claim.scheme : SCHEME_FLOAT, false };
    const char *group = fused_group_of(layer->name, view->config, &survey->arena);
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
                 first->name, scheme_names[first->scheme], own.name, scheme_names[own.scheme],
                 group);
}

static void note_features(const struct folder_view *view, struct survey *survey,
                          const struct stored_layer *layer)
{
    enum scheme scheme = layer->claim.scheme;

    if (!layer->is_quantized && strstr(layer->name, ".shared_experts."))
        survey->features |= HAS_FLOAT_SHARED_EXPERTS;
    if (!layer->is_quantized || !scheme)
        return;
    /* FP8 weights need the device's support, whether or not the inputs are FP8 too. */
    if (layer->weight->dtype == DTYPE_E4M3 || layer->weight->dtype == DTYPE_E5M2)
        scheme = SCHEME_FP8;
    survey->features |=
        layer_features(scheme, experts_prefix(layer->name), is_attention(layer->name));
    survey->schemes[is_attention(layer->name)] |= BIT(scheme);
    if (ends_with(layer->name, ".kv_b_proj"))
        survey->features |= HAS_QUANTIZED_KV_B;
    if (scheme == SCHEME_W8A8 && shards_find(view->stored, layer->name, ".bias"))
        survey->features |= HAS_DYNAMIC_BIAS;
    if (layer->claim.is_asymmetric && !is_ascend_format(view->dialect->format))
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

static void check_layers(const struct folder_view *view, struct survey *survey)
{
    bool is_ascend = is_ascend_format(view->dialect->format);

    struct stored_layer layer;

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (!is_ascend && stacks_experts(tensor->name, tensor->shape))
            check_compressed_tensors_stack(view, tensor);
        if (!as_layer(view, tensor, &survey->arena, &layer))
            continue;
        (is_ascend ? check_ascend_layer : check_compressed_tensors_layer)(view, &layer);
        check_group(view, survey, &layer);
        note_features(view, survey, &layer);
        if (!view->is_family_known && !layer.is_quantized && role_of(layer.name) == ROLE_UNKNOWN)
            table_add(&survey->parents, sibling_of(layer.name, "", &survey->arena), view);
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
        check_layers(view, &survey);
    else if (view->dialect->name)
        survey.features |= BIT(view->dialect->scheme);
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
