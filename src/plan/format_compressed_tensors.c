/* The format of vLLM, SGLang and transformers. */
#include <ctype.h>
#include <string.h>

#include "formats/dialects/compressed_tensors.h"
#include "quant/int4.h"
#include "src/plan/format.h"

static bool has_scheme(const struct scheme *scheme)
{
    return !is_sparse(scheme);
}

/* Four codes fill an I32, each 128 above its value. */
static void pack_int8(uint8_t *codes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        codes[i] += 128;
    memset(codes + count, 0, round_up(count, 4) - count);
}

static void add_linear(struct plan *plan, const struct planned_linear *planned)
{
    const struct scheme *scheme = planned->scheme;
    struct arena *arena = &plan->arena;
    bool is_int4 = has_codes(scheme, CODE_INT4), is_packed = is_int4 || is_weight_only(scheme);

    if (is_packed)
        format_add_codes(plan, planned, "weight_packed", DTYPE_I32)->pack =
            is_int4 ? pack_int4_columns : pack_int8;
    else
        format_add_codes(plan, planned, "weight",
                         has_codes(scheme, CODE_E4M3) ? DTYPE_E4M3 : DTYPE_I8);
    format_add_scales(plan, planned, "weight_scale", plan->dtype);
    if (is_packed)
        format_add_companion(plan, planned, "weight_shape", RECIPE_BYTES, DTYPE_I64,
                             SHAPE(arena, 2))
            ->bytes = SHAPE(arena, planned->linear->rows, planned->linear->cols).dims;
    if (is_static(scheme)) {
        struct affine grid = planned->input_grid;
        format_add_number(plan, planned, "input_scale", plan->dtype, grid.scale);
        if (target_takes_zero_points(&plan->options->target))
            format_add_number(plan, planned, "input_zero_point", DTYPE_I8, grid.zero_point);
    }
}

static void add_cache_scales(struct plan *plan, const struct planned_linear *keys,
                             const float *peaks)
{
    size_t width = keys->linear->rows;

    for (size_t half = 0; half < CACHE_HALVES; half++) {
        float scale = symmetric_scale(kernels_c.max_magnitude(peaks + half * width, width),
                                      code_traits[CODE_E4M3].largest, precision_of(plan));
        format_add_beside(plan, keys, cache_names[CODE_E4M3][half].scale, &scale, 1);
    }
}

/* ---- `ignore` and `targets` ----
 * Each loader matches entries against its own module names, which differ from the checkpoint's in
 * their first components, and some SGLang versions match a literal as a substring. So an entry is
 * a regex for the shortest ending of a name that tells it from every linear of another scheme. */

#define ANY_START "re:(.*\\.)?"
#define ANYTHING_BELOW "(\\..*)?"

/* vLLM asks about "experts.0.gate_proj" whatever the files call it. */
#define EXPERT_PROJECTIONS "\\.\\d+\\.(\\w+_proj|w[123])"

/* A kind is a name as a regex, with its numbers left open. */
struct others {
    struct arena arena;
    struct table by_kind, endings;
};

static bool is_routed(const struct linear *linear)
{
    return linear->role == ROLE_EXPERT_STACK ||
           (linear->role == ROLE_PROJECTION && experts_prefix(linear->name));
}

/* For routed experts it stops after "experts": all those of a layer share their scheme. */
static const char *regex_for(const struct linear *linear, bool any_numbers, struct arena *arena)
{
    const char *name =
        is_routed(linear) ? experts_module_of(linear->tensor->name, arena) : linear->name;
    char *regex = arena_allocate(arena, 3 * strlen(name) + 1, 1), *out = regex;

    for (const char *at = name; *at;) {
        size_t digits = strspn(at, "0123456789");
        if (any_numbers && digits && at > name && at[-1] == '.' &&
            (at[digits] == '.' || !at[digits])) {
            out = stpcpy(out, "\\d+");
            at += digits;
            continue;
        }
        if (ispunct((unsigned char)*at) && *at != '_')
            *out++ = '\\';
        *out++ = *at++;
    }
    return regex;
}

/* What follows the first component of a regex for a name; NULL if nothing does. */
static const char *drop_component(const char *regex)
{
    const char *dot = strstr(regex, "\\.");
    return dot ? dot + 2 : NULL;
}

static void add_other(struct others *others, const char *kind)
{
    if (table_add(&others->by_kind, kind, kind))
        return;
    for (const char *ending = kind; ending; ending = drop_component(ending)) {
        if (!table_get(&others->endings, ending))
            table_add(&others->endings, ending, arena_allocate(&others->arena, 1, sizeof(size_t)));
        ++*(size_t *)table_get(&others->endings, ending);
    }
}

/* How many of the other kinds end in these whole components. */
static size_t count_ending(const struct others *others, const char *ending)
{
    const size_t *count = table_get(&others->endings, ending);
    return count ? *count : 0;
}

/* The entry, up to the end of the linear's name. */
static const char *entry_for(struct others *others, const struct linear *linear)
{
    struct arena *arena = &others->arena;
    const char *kind = regex_for(linear, true, arena), *shortest = NULL;

    if (!table_get(&others->by_kind, kind)) {
        /* Two components at least, so that the ending says where the linear is. */
        for (const char *at = kind; at && (at == kind || drop_component(at));
             at = drop_component(at))
            if (!count_ending(others, at))
                shortest = at;
        return arena_printf(arena, "%s%s",
                            shortest ? ANY_START : "re:", shortest ? shortest : kind);
    }
    /* Some of its kind have another scheme, so the numbers matter. */
    const char *exact = regex_for(linear, false, arena);
    if (count_ending(others, kind) > 1)
        return arena_printf(arena, "re:%s", exact);
    while ((starts_with(kind, "model\\.") || starts_with(kind, "language_model\\.")) &&
           count_ending(others, drop_component(kind)) == 1) {
        kind = drop_component(kind);
        exact = drop_component(exact);
    }
    return arena_printf(arena, ANY_START "%s", exact);
}

/* transformers renames Mixtral's block to "mlp" as it loads. Were the experts not matched under
 * that name, it would take their codes for floats. */
static const char *with_either_block_name(const char *entry, struct arena *arena)
{
    static const char own[] = "block_sparse_moe";
    const char *at = strstr(entry, own);

    if (!at)
        return entry;
    return arena_printf(arena, "%.*s(%s|mlp)%s", (int)(at - entry), entry, own, at + strlen(own));
}

/* Servers translate a literal entry to their own names for these modules, but not a regex. */
static const char *with_served_names(const char *entry, json_object *config, struct arena *arena)
{
    static const struct {
        const char *family, *stored, *served;
    } renames[] = {
        { "gpt_oss", "self_attn", "attn" },    { "deepseek_v4*", "attn", "self_attn" },
        { "deepseek_v4*", "ffn", "mlp" },      { "deepseek_v4*", "w1", "gate_proj" },
        { "deepseek_v4*", "w2", "down_proj" }, { "deepseek_v4*", "w3", "up_proj" },
    };

    for (size_t i = 0; i < COUNT_OF(renames); i++) {
        const char *stored = renames[i].stored, *at = strstr(entry, stored);
        if (at && config_is_family(config, LIST(renames[i].family)))
            entry = arena_printf(arena, "%.*s(%s|%s)%s", (int)(at - entry), entry, stored,
                                 renames[i].served, at + strlen(stored));
    }
    return entry;
}

/* Some of Gemma 4's layers have no v_proj, but vLLM asks for the scheme of all three parts. */
static const char *with_absent_values(const char *entry, const struct plan *plan,
                                      const struct linear *linear, struct arena *arena)
{
    static const char keys[] = "k_proj$";

    if (!ends_with(entry, keys) || plan_linear(plan, sibling_of(linear->name, "v_proj", arena)) ||
        !config_is_family(plan->source->config, LIST("gemma4*")))
        return entry;
    return arena_printf(arena, "%.*s[kv]_proj$", (int)(strlen(entry) - strlen(keys)), entry);
}

static const char *whole_entry(struct others *others, const struct linear *linear,
                               const struct scheme *scheme)
{
    /* Loaders rename the linears inside a tower. */
    if (linear->role == ROLE_TOWER)
        return arena_printf(&others->arena, ANY_START "%s" ANYTHING_BELOW "$",
                            tower_of(linear->name));
    const char *entry = entry_for(others, linear);
    if (!is_routed(linear))
        return arena_printf(&others->arena, "%s$", entry);
    if (!scheme)
        return arena_printf(&others->arena, "%s" ANYTHING_BELOW "$", entry);
    return arena_printf(&others->arena, "%s" EXPERT_PROJECTIONS "$",
                        with_either_block_name(entry, &others->arena));
}

/* Appends entries that match the linears of one scheme and no others; `lm_head` is left out. */
static void add_name_patterns(json_object *entries, const struct plan *plan,
                              const struct scheme *scheme)
{
    const struct linear *linears = plan->policy->linears.all.items;
    struct others others = { 0 };
    struct table written = { 0 };

    for (size_t i = 0; i < plan->linear_count; i++)
        if (plan->linears[i].scheme != scheme)
            add_other(&others, regex_for(&linears[i], true, &others.arena));
    for (size_t i = 0; i < plan->linear_count; i++) {
        if (plan->linears[i].scheme != scheme || linears[i].role == ROLE_EMBEDDING ||
            text_is(linears[i].name, "lm_head"))
            continue;
        const char *entry = with_served_names(whole_entry(&others, &linears[i], scheme),
                                              plan->source->config, &others.arena);
        entry = with_absent_values(entry, plan, &linears[i], &others.arena);
        if (!table_add(&written, entry, entry))
            json_object_array_add(entries, json_object_new_string(entry));
    }
    table_free(&others.endings);
    table_free(&others.by_kind);
    table_free(&written);
    arena_free(&others.arena);
}

static void describe(struct plan *plan, json_object *config)
{
    json_object *rules = compressed_tensors_begin(config);
    bool has_zero_points = target_takes_zero_points(&plan->options->target);
    bool is_used[MAX_SCHEMES] = { false };
    size_t groups = 0;

    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct scheme *scheme = plan->linears[i].scheme;
        groups += scheme && !is_used[scheme_number(scheme)];
        is_used[scheme_number(scheme)] = true;
    }
    /* With several groups none may target the class: vLLM would take that for a fused linear
     * before it looked for its parts. */
    for (const struct scheme *scheme = schemes; scheme->name; scheme++) {
        json_object *targets = is_used[scheme_number(scheme)]
                                   ? compressed_tensors_add_group(rules, scheme, has_zero_points)
                                   : NULL;
        if (targets && groups > 1)
            add_name_patterns(targets, plan, scheme);
        else if (targets)
            json_object_array_add(targets, json_object_new_string("Linear"));
    }
    if (plan->options->cache_code)
        compressed_tensors_add_cache(rules);
    /* A tied head is a Linear with no tensor of its own. */
    json_object *ignore = json_set_array(rules, "ignore");
    json_object_array_add(ignore, json_object_new_string("lm_head"));
    add_name_patterns(ignore, plan, NULL);
}

/* ---- What loaders demand ---- */

#define UNCHECKED ((struct shape){ -1, NULL })

/* Whether loaders build the module as a Linear that takes whatever scheme its name matches. */
static bool is_surely_linear(const struct folder_view *view, enum role role)
{
    const char *model_type = json_string(view->config, "model_type");

    /* Most families' routers are modules of their own, but in vLLM Qwen's are Linears. */
    if (role == ROLE_ROUTER)
        return model_type && starts_with(model_type, "qwen");
    return role == ROLE_PROJECTION || role == ROLE_HEAD || role == ROLE_READ_AS_FLOAT;
}

static void check_float_linear(const struct folder_view *view, const struct stored_linear *linear)
{
    enum role role = role_of(linear->name);

    /* Kimi-K2.5's rules stand in text_config, and name the head as the text model does. */
    if (ends_with(linear->name, ".lm_head") && !dialect_claim(view->dialect, "lm_head").scheme)
        return;
    if (linear->claim.scheme && is_surely_linear(view, role))
        problem(view->findings,
                "%s is stored as %s, but config.json says that it is quantized; add it to "
                "quantization_config.ignore",
                linear->name, dtype_name(linear->weight->dtype));
    else if (linear->claim.scheme && role == ROLE_UNKNOWN)
        doubt(
            view->findings,
            "%s is float and not ignored; if it is a Linear, add it to quantization_config.ignore",
            linear->name);
}

/* An `ignore` regex without its "$" catches "gate_up_proj" along with the router "gate". */
static void check_fused_name(const struct folder_view *view, const struct stored_linear *linear)
{
    const char *fused = fused_name_of(linear->name);
    char name[2 * MAX_NAME_BYTES];

    if (!fused || experts_prefix(linear->name))
        return;
    snprintf(name, sizeof name, "%.*s%s", (int)(last_part(linear->name, '.') - linear->name),
             linear->name, fused);
    struct claim claim = dialect_claim(view->dialect, name);
    if (claim.is_listed && !claim.scheme)
        problem(view->findings,
                "%s is quantized, but `ignore` matches the fused %s; end that entry with $",
                linear->name, name);
}

static void check_linear(const struct folder_view *view, const struct stored_linear *linear)
{
    const struct claim *claim = &linear->claim;
    const struct stored_tensor *weight = linear->weight;
    uint64_t column[] = { weight->shape.dims[0], 1 }, row[] = { 1, weight->shape.dims[1] };

    if (!linear->is_quantized) {
        check_float_linear(view, linear);
        return;
    }
    if (!claim->scheme) {
        problem(view->findings,
                "%s is stored as %s, but config.json %s; correct quantization_config", linear->name,
                dtype_name(weight->dtype), claim->is_listed ? "ignores it" : "has no group for it");
        return;
    }
    bool is_float = weight->dtype == DTYPE_E4M3 || weight->dtype == DTYPE_E5M2;
    if (!is_weight_only(claim->scheme) && is_float != (has_codes(claim->scheme, CODE_E4M3)))
        problem(view->findings,
                "%s is stored as %s, but described as %s; correct quantization_config",
                linear->name, dtype_name(weight->dtype), scheme_name(claim->scheme));
    expect_part(
        view, linear, ".weight_scale",
        claim->is_per_channel ? (struct shape){ 2, linear->is_slab ? row : column } : UNCHECKED,
        FLOAT_DTYPES | (claim->is_per_channel ? 0 : DTYPE_BIT(DTYPE_U8) | DTYPE_BIT(DTYPE_E8M0)));
    if (claim->is_static)
        expect_part(view, linear, ".input_scale", UNCHECKED, FLOAT_DTYPES);
    if (claim->is_static && claim->inputs.has_zero)
        expect_part(view, linear, ".input_zero_point", UNCHECKED,
                    DTYPE_BIT(DTYPE_I8) | DTYPE_BIT(DTYPE_I32));
    check_fused_name(view, linear);
}

/* vLLM asks for the scheme of the first expert's projections, whatever the files call them. */
static void check_stack(const struct folder_view *view, const struct stored_tensor *stack)
{
    struct arena arena = { 0 };
    const char *experts = experts_module_of(stack->name, &arena);

    if (is_plain_float(stack->dtype) &&
        dialect_claim(view->dialect, arena_printf(&arena, "%s.0.gate_proj", experts)).scheme)
        problem(view->findings,
                "%s is stored as %s, but config.json says that %s is quantized, so vLLM would load "
                "it as zeros; add a regex for all below that to quantization_config.ignore",
                stack->name, dtype_name(stack->dtype), experts);
    arena_free(&arena);
}

static void check_folder(const struct folder_view *view)
{
    bool is_tied =
        config_ties_embeddings(view->config) && !shards_find(view->stored, "lm_head", ".weight");

    if (is_tied && dialect_claim(view->dialect, "lm_head").scheme)
        problem(view->findings, "lm_head is tied to the embedding, but config.json says that it is "
                                "quantized; add it to quantization_config.ignore");
}

const struct output_format compressed_tensors_format = {
    .name = "compressed-tensors",
    .plural = "compressed-tensors folders",
    .has_scheme = has_scheme,
    .cache_code = CODE_E4M3,
    .add_linear = add_linear,
    .add_cache_scales = add_cache_scales,
    .describe = describe,
    .check_linear = check_linear,
    .check_stack = check_stack,
    .check_folder = check_folder,
};
