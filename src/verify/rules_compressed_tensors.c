#include <string.h>

#include "src/model/roles.h"
#include "src/verify/rules.h"

#define UNCHECKED ((struct shape){ -1, NULL })

/* Whether loaders build the layer as a Linear that takes whatever scheme its name matches. */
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

void check_compressed_tensors_linear(const struct folder_view *view,
                                     const struct stored_linear *linear)
{
    const struct claim *claim = &linear->claim;
    const struct stored_tensor *weight = linear->weight;
    uint64_t column[] = { weight->shape.dims[0], 1 };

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
    expect_part(view, linear, ".weight_scale",
                claim->is_per_channel ? (struct shape){ 2, column } : UNCHECKED,
                FLOAT_DTYPES |
                    (claim->is_per_channel ? 0 : DTYPE_BIT(DTYPE_U8) | DTYPE_BIT(DTYPE_E8M0)));
    if (claim->is_static)
        expect_part(view, linear, ".input_scale", UNCHECKED, FLOAT_DTYPES);
    if (claim->is_static && claim->inputs.has_zero)
        expect_part(view, linear, ".input_zero_point", UNCHECKED,
                    DTYPE_BIT(DTYPE_I8) | DTYPE_BIT(DTYPE_I32));
    check_fused_name(view, linear);
}

/* vLLM asks for the scheme of the first expert's projections, whatever the files call them. */
void check_compressed_tensors_stack(const struct folder_view *view,
                                    const struct stored_tensor *stack)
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

void check_compressed_tensors_folder(const struct folder_view *view)
{
    bool is_tied =
        config_ties_embeddings(view->config) && !shards_find(view->stored, "lm_head", ".weight");

    if (is_tied && dialect_claim(view->dialect, "lm_head").scheme)
        problem(view->findings, "lm_head is tied to the embedding, but config.json says that it is "
                                "quantized; add it to quantization_config.ignore");
}
