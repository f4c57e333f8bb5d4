/* What loaders demand of any format. `verify` applies these rules to a folder, and the writer to
 * its plan. */
#include <string.h>

#include "formats/dialects/ascend.h"
#include "formats/shards.h"
#include "src/plan/format.h"
#include "src/verify/verify.h"

struct survey {
    struct arena arena;
    struct table groups;  /* the first member of each fused group */
    struct table parents; /* of unrecognised float linears, in a family that we do not know */
    unsigned features;
    struct scheme_use schemes;
    const struct scheme *unknown; /* one that no server is known to load */
    bool has_read_only;           /* packed codes that we do not write */
};

static bool is_slab(const struct folder_view *view, const char *module)
{
    return experts_prefix(module) && is_expert_slab(expert_layout_of(view->config), module) &&
           shards_find(view->stored, module_of(module).text, ".gate_up_proj.weight");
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
    linear->is_slab = is_slab(view, linear->name);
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
    bool is_tolerated = server_of(view->target)->may_fuse_with_float &&
                        (!first->scheme || !own.scheme) && !experts_prefix(own.name);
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
    unsigned features =
        linear_features(scheme, experts_prefix(linear->name), is_attention(linear->name));
    survey->features |= features;
    if (!features)
        survey->unknown = scheme;
    scheme_use_add(&survey->schemes, scheme, linear->name, view->config);
    if (ends_with(linear->name, ".kv_b_proj"))
        survey->features |= HAS_QUANTIZED_KV_B;
    if ((features & HAS_DYNAMIC_W8A8) && shards_find(view->stored, linear->name, ".bias"))
        survey->features |= HAS_DYNAMIC_BIAS;
    if (linear->claim.inputs.has_zero && !is_ascend_format(view->dialect->format))
        survey->features |= HAS_INPUT_ZERO_POINTS;
}

/* We cannot know which linears the servers fuse in a family that we do not know. */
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

static void expect_cache_part(const struct folder_view *view, const char *keys, const char *part)
{
    const char *name = sibling_of(keys, part, &view->findings->arena);

    if (!table_get(&view->stored->by_name, name))
        findings_add(view->findings, is_mtp(name, view->config) ? FINDING_DOUBT : FINDING_PROBLEM,
                     "%s is missing, though the KV cache is described as quantized" REQUANTIZE,
                     name);
}

/* Without its scales, a server would round the cache in steps of 1. */
static void check_cache_parts(const struct folder_view *view, const struct stored_linear *linear)
{
    enum code code = dialect_cache_code(view->dialect);

    if (!code || !makes_cached_keys(linear->name))
        return;
    for (size_t half = 0; half < CACHE_HALVES; half++) {
        expect_cache_part(view, linear->name, cache_names[code][half].scale);
        if (code == CODE_INT8)
            expect_cache_part(view, linear->name, cache_names[code][half].offset);
    }
}

static void check_linears(const struct folder_view *view, struct survey *survey)
{
    const struct output_format *format = output_formats[view->dialect->format];
    struct stored_linear linear;

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (format->check_stack && stacks_experts(tensor->name, tensor->shape))
            format->check_stack(view, tensor);
        if (!as_linear(view, tensor, &survey->arena, &linear))
            continue;
        check_group(view, survey, &linear);
        if (linear.is_quantized && linear.claim.is_read_only) {
            survey->has_read_only = true;
            continue; /* pairing checks its parts */
        }
        check_cache_parts(view, &linear);
        format->check_linear(view, &linear);
        note_features(view, survey, &linear);
        if (!view->is_family_known && !linear.is_quantized && has_unknown_fusion(linear.name))
            table_add(&survey->parents, sibling_of(linear.name, "", &survey->arena), view);
    }
    survey->features |= cache_features(dialect_cache_code(view->dialect));
    check_neighbours(view, survey);
    format->check_folder(view);
    if (survey->unknown)
        unchecked(view->findings, "whether any server loads %s", survey->unknown->name);
}

static void check_stacks(const struct folder_view *view)
{
    const struct server *server = server_of(view->target);
    struct name_list stacks = { 0 }, quantized = { 0 };

    for (size_t i = 0; i < view->stored->tensors.count; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (!stacks_experts(tensor->name, tensor->shape))
            continue;
        name_list_add(&stacks, tensor->name);
        if (!is_plain_float(tensor->dtype))
            name_list_add(&quantized, tensor->name);
    }
    struct target target = target_serving(*view->target, view->config);
    const struct server *serving = server_of(&target);

    if (stacks.count && server_needs_split_experts(view->target, view->config))
        problem(view->findings,
                "%s needs a tensor for each expert, and these stack them: %s; use `requant "
                "convert --engine %s`, which splits them",
                server->title, stacks.text, server->name);
    else if (stacks.count && view->dialect->format && serving->refuses_quantized_stacks)
        problem(view->findings,
                "in a quantized folder %s needs a tensor for each expert, and these stack them: "
                "%s" REQUANTIZE,
                serving->title, stacks.text);
    if (quantized.count)
        unchecked(view->findings, "whether the description fits these stacks of experts: %s",
                  quantized.text);
}

/* In a family that is published in stacks of its own, not every loader takes single experts. */
static void check_single_experts(const struct folder_view *view)
{
    const struct expert_layout *layout = expert_layout_of(view->config);
    const char *single = NULL, *quantized_slab = NULL;

    for (size_t i = 0; i < view->stored->tensors.count && layout != &usual_expert_layout; i++) {
        const struct stored_tensor *tensor = &view->stored->tensors.items[i];
        if (!single && matches_any(tensor->name, LIST("*.experts.0.gate_proj.weight*")))
            single = tensor->name;
        if (ends_with(tensor->name, ".experts.0.gate_up_proj.weight") &&
            !is_plain_float(tensor->dtype))
            quantized_slab = tensor->name;
    }
    if (single && layout->is_served_as_slabs)
        problem(view->findings,
                "vLLM skips this family's experts under names like %s; run `requant quantize` or "
                "`requant convert` on the folder, which join gate and up",
                single);
    else if (single && !view->dialect->name)
        findings_add(
            view->findings, view->target->engine == ENGINE_MINDIE ? FINDING_PROBLEM : FINDING_DOUBT,
            "transformers and MindIE take this family's float experts only in stacks, not as "
            "%s; `requant convert` stacks them",
            single);
    if (quantized_slab && layout->has_biases && view->target->engine == ENGINE_VLLM_ASCEND)
        problem(view->findings,
                "%s is quantized, and vllm-ascend has no biases for such experts; use `requant "
                "convert`",
                quantized_slab);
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

/* Returns NEEDS_STAND_IN or 0. A user who has not named the server may have another. */
static unsigned check_loadable(const struct folder_view *view)
{
    struct target target = target_serving(*view->target, view->config);
    const struct server *server = server_of(&target);
    const char *reason = server->why_unloadable ? server->why_unloadable(view) : NULL;

    if (!reason)
        return 0;
    findings_add(view->findings, target.is_engine_implied ? FINDING_DOUBT : FINDING_PROBLEM,
                 "%s cannot load this model: %s; use --engine %s", server->title, reason,
                 servers[server->stand_in]->name);
    return NEEDS_STAND_IN;
}

unsigned check_rules(const struct folder_view *view)
{
    enum format format = view->dialect->format;
    struct survey survey = { .features = model_features(view->config, config_dtype(view->config)) };

    if (format)
        check_linears(view, &survey);
    else if (view->dialect->name)
        survey.features |= scheme_features(view->dialect->scheme);
    else
        check_undescribed(view);
    check_stacks(view);
    check_single_experts(view);

    struct folder_traits traits = { view->config, format, survey.features | check_loadable(view) };
    struct target serving = target_serving_folder(*view->target, traits);
    if (format ? survey.has_read_only : view->dialect->has_packed_codes)
        unchecked(view->findings, "whether the server and the device run its packed layers: "
                                  "requant has rules only for the encodings that it writes");
    else if (server_of(&serving)->check_tensors)
        server_of(&serving)->check_tensors(view, survey.schemes);
    /* Whichever server takes an Ascend folder, it is one on Ascend. */
    if (!serving.engine && is_ascend_format(format) && (survey.features & HAS_QUANTIZED_KV_B))
        problem(view->findings, "kv_b_proj is quantized, and Ascend servers need it in float; "
                                "quantize the model again without it");
    target_check(&serving, traits, view->findings);
    table_free(&survey.parents);
    table_free(&survey.groups);
    arena_free(&survey.arena);
    return traits.features;
}

/* ---- A plan: its config and description are parsed back from their text, as a loader would ----
 */

static const struct planned_file *find_text(const struct plan *plan, const char *glob)
{
    for (size_t i = plan->shard_count; i < plan->files.count; i++)
        if (plan->files.items[i].pieces->recipe == RECIPE_BYTES &&
            matches_any(plan->files.items[i].name, LIST(glob)))
            return &plan->files.items[i];
    return NULL;
}

static void list_tensors(struct shard_set *stored, const struct plan *plan)
{
    for (size_t i = 0; i < plan->shard_count; i++)
        for (size_t k = 1; k < plan->files.items[i].piece_count; k++) {
            const struct piece *piece = &plan->files.items[i].pieces[k];
            array_push(&stored->tensors, (struct stored_tensor){ .name = piece->name,
                                                                 .dtype = piece->dtype,
                                                                 .shape = piece->shape });
        }
    for (size_t i = 0; i < stored->tensors.count; i++)
        table_add(&stored->by_name, stored->tensors.items[i].name, &stored->tensors.items[i]);
}

static int read_dialect(struct dialect *dialect, const struct plan *plan, json_object *config,
                        struct error *err)
{
    const struct planned_file *description = find_text(plan, ASCEND_DESCRIPTIONS);

    if (!description)
        return dialect_read(dialect, NULL, config, err);
    dialect->name = "ascend";
    dialect->path = description->name;
    return ascend_parse(dialect, description->pieces->bytes, err);
}

static void check_planned_files(const struct plan *plan, const char *folder,
                                const struct target *serving, struct findings *findings)
{
    const struct server *server = server_of(serving);
    bool opens_adapter =
        server_of(&plan->options->target)->opens_every_shard || !text_is(plan->shard_stem, "model");
    size_t entries = 2; /* the manifest and the run folder */

    for (size_t i = 0; i < plan->files.count; i++) {
        const struct planned_file *file = &plan->files.items[i];
        entries += !strchr(file->name, '/');
        if (opens_adapter && is_adapter_file(file->name) && is_shard_name(file->name))
            doubt(findings,
                  "the server would take %s for a shard; move the adapter to a folder of its own "
                  "before serving",
                  file->name);
        if (server->check_size)
            server->check_size(file->name, file->size, findings);
    }
    if (server->check_folder)
        server->check_folder(folder, entries, serving, findings);
}

int review_plan(const struct plan *plan, const char *folder, struct findings *findings,
                unsigned *features, struct error *err)
{
    const struct planned_file *config_file = find_text(plan, CONFIG_NAME);
    json_object *config =
        config_file ? json_parse(CONFIG_NAME, config_file->pieces->bytes, err) : NULL;
    struct dialect dialect = { 0 };
    struct shard_set stored = { 0 };

    int status = config_file && !config ? -1 : read_dialect(&dialect, plan, config, err);

    if (!status) {
        if (dialect.format || server_of(&plan->options->target)->check_tensors)
            list_tensors(&stored, plan);
        *features =
            check_rules(&(struct folder_view){ config, &dialect, &stored, &plan->options->target,
                                               findings, model_can_be_checked(plan->source) });
        struct target serving = target_serving_folder(
            plan->options->target, (struct folder_traits){ config, dialect.format, *features });
        check_planned_files(plan, folder, &serving, findings);
    }
    shards_close(&stored);
    dialect_close(&dialect);
    json_object_put(config);
    return status;
}
