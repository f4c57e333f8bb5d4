/* What the two Ascend layouts hold. */
#include <math.h>
#include <sys/stat.h>

#include "tests/support/ascend.h"

SUITE(ascend_output);

static const struct scheme {
    const char *flag, *type, *in_config;
} schemes[] = { { "w8a8", "W8A8_DYNAMIC", "w8a8_dynamic" },
                { "w8a8-static", "W8A8", "w8a8" },
                { "w8a16", "W8A16", "w8a16" } };

static const struct variant {
    const char *format, *flag, *torch_name;
    enum dtype dtype, float_dtype, deq_dtype;
} variants[] = {
    { "ascend", "bf16", "bfloat16", BF16, F32, F32 },
    { "ascend", "fp16", "float16", F16, F32, I64 },
    { "ascend-legacy", "bf16", "bfloat16", BF16, BF16, F32 },
    { "ascend-legacy", "fp16", "float16", F16, F16, I64 },
};

static struct tensor *expect_part(const struct model *output, const char *module, const char *leaf,
                                  enum dtype dtype, struct shape shape)
{
    struct tensor *part = part_of(output, module, leaf);

    expect_layout(part, dtype, shape);
    return part;
}

/* Loaders cast scales to the model's dtype, which must not change them. */
static void expect_exact_in(enum dtype dtype, double value)
{
    cr_assert(value > 0 && decode(dtype, encode(dtype, value)) == value, "%s%a", current_case(),
              value);
}

static void expect_codes(const struct tensor *weight, const struct model *output,
                         const struct variant *variant)
{
    const char *module = module_of(weight);
    size_t rows = weight->shape.dims[0], cols = weight->shape.dims[1];
    struct tensor *codes = expect_part(output, module, "weight", I8, weight->shape);
    struct tensor *scales =
        expect_part(output, module, "weight_scale", variant->float_dtype, SHAPE(rows, 1));
    struct tensor *offsets =
        expect_part(output, module, "weight_offset", variant->float_dtype, SHAPE(rows, 1));

    for (size_t row = 0; row < rows; row++) {
        float scale = (float)value_at(scales, row), most = 0;
        expect_exact_in(variant->dtype, scale);
        for (size_t i = row * cols; i < (row + 1) * cols; i++) {
            most = fmaxf(most, fabsf(weight_at(weight, i)));
            if (value_at(codes, i) != fmaxf(-127, fminf(127, rintf(weight_at(weight, i) / scale))))
                cr_assert_fail("%s%s: code %zu", current_case(), module, i);
        }
        cr_assert(fabsf(scale * 127 / most - 1) < 0x1p-7 && value_at(offsets, row) == 0,
                  "%s%s: row %zu", current_case(), module, row);
    }
}

/* deq = f32(s * ws), and quant_bias = round(bias / deq - z * sum of the row's codes). A smoothed
 * bias is stored with a relative error, which quant_bias need not share. */
static void expect_static_parts(const struct model *output, const char *module,
                                const struct variant *variant, double bias_error)
{
    struct tensor *codes = part_of(output, module, "weight"),
                  *bias = find_tensor(output, text("%s.bias", module));
    struct tensor *scales = part_of(output, module, "weight_scale");
    struct shape per_row = SHAPE(codes->shape.dims[0]);
    double s =
        value_at(expect_part(output, module, "input_scale", variant->float_dtype, SHAPE(1)), 0);
    double z =
        value_at(expect_part(output, module, "input_offset", variant->float_dtype, SHAPE(1)), 0);
    struct tensor *deq = expect_part(output, module, "deq_scale", variant->deq_dtype, per_row);
    struct tensor *quant_bias = expect_part(output, module, "quant_bias", I32, per_row);

    expect_exact_in(variant->dtype, s);
    cr_assert(z == rint(z) && z >= -128 && z <= 127);
    for (size_t row = 0; row < per_row.dims[0]; row++) {
        float product = (float)(s * value_at(scales, row));
        double shift = bias ? value_at(bias, row) / product : 0,
               wanted = shift - z * row_sum(codes, row);
        cr_assert_eq(deq_scale_at(deq, row), product, "%s%s: row %zu", current_case(), module, row);
        cr_assert_leq(fabs(value_at(quant_bias, row) - wanted), 0.501 + fabs(shift) * bias_error,
                      "%s%s: quant_bias is %g, not %g", current_case(), module,
                      value_at(quant_bias, row), wanted);
    }
}

static void expect_description(const struct model *output, json_object *description,
                               const char *type, bool is_legacy)
{
    EACH_TENSOR (tensor, output) {
        cr_assert_str_eq(string_at(description, text("/%s", tensor->name)),
                         matches("*_proj.!(bias)", tensor->name) ? type : "FLOAT", "%s%s",
                         current_case(), tensor->name);
        json_object_object_del(description, tensor->name);
    }
    expect_json(
        description,
        text("{'model_quant_type': '%s'%s}", type,
             is_legacy ? ""
                       : ", 'version': '1.0.0', 'group_size': 0, 'metadata': {}, 'optional': {}"));
}

static struct model *read_variant(const struct variant *variant, const struct scheme *scheme)
{
    bool is_legacy = matches("*legacy", variant->format);
    struct model *output =
        is_legacy
            ? read_output_named("out", text("quant_model_weight_%s", scheme->in_config), false)
            : read_ascend("out");
    const char *name =
        is_legacy ? text("quant_model_description_%s.json", scheme->in_config) : DESCRIPTION;

    expect_description(output, read_json(text("out/%s", name)), scheme->type, is_legacy);
    cr_assert(!exists("out/" INDEX_NAME) && exists("out/" DESCRIPTION) != is_legacy);
    return output;
}

static void check_variant(const struct variant *variant, const struct scheme *scheme)
{
    struct model *source = write_inputs(as_qwen2(LLAMA(.layers = 1)));
    bool is_static = matches("*static", scheme->flag);
    size_t count = 0;

    expect_success(REQUANT(SMOOTH("--method", "rtn", "--format", variant->format, "--dtype",
                                  variant->flag, "--layer", text("*_proj=%s", scheme->flag))));
    struct model *output = read_variant(variant, scheme);
    EACH_TENSOR (tensor, source) {
        bool is_layer = matches("*_proj.weight", tensor->name);
        if (is_layer)
            expect_codes(tensor, output, variant);
        else
            expect_cast(tensor, get_tensor(output, tensor->name),
                        matches("*.bias", tensor->name) ? variant->float_dtype : variant->dtype);
        if (is_layer && is_static)
            expect_static_parts(output, module_of(tensor), variant, 0);
        count += !is_layer ? 1 : is_static ? 7 : 3;
    }
    set_config(source, "/torch_dtype", text("'%s'", variant->torch_name));
    set_config(source, "/quantize", text("'%s'", scheme->in_config));
    expect_json(output->config, json_object_to_json_string(source->config));
    cr_assert_eq(count_at(EXPECT_SOUND(VERIFY("out")), "/tensors"), count);
}

Test(ascend_output, each_layout_dtype_and_scheme)
{
    EACH (variant, variants)
        EACH (scheme, schemes) {
            start_case(text("%s %s %s", variant->format, variant->flag, scheme->flag));
            check_variant(variant, scheme);
        }
}

static double number_of(const struct model *output, const char *module, const char *leaf)
{
    return value_at(part_of(output, module, leaf), 0);
}

Test(ascend_output, smoothing_reaches_quant_bias_and_groups_share_a_grid)
{
    EACH (variant, variants) {
        start_case(text("%s %s", variant->format, variant->flag));
        struct model *source = as_qwen2(LLAMA(.layers = 1));
        set_value(weight_of(source, "layers.0.input_layernorm"), 3, 30);
        set_value(get_tensor(source, "model.layers.0.self_attn.v_proj.bias"), 5, 40);
        write_inputs(source);
        expect_success(REQUANT(SMOOTH("--format", variant->format, "--dtype", variant->flag,
                                      "--layer", "*_proj=w8a8-static")));

        struct model *output = read_variant(variant, &schemes[1]);
        cr_assert_neq(value_at(get_tensor(output, "model.layers.0.self_attn.v_proj.bias"), 5), 40,
                      "the bias was not smoothed");
        EACH_TENSOR (tensor, source)
            if (matches("*_proj.weight", tensor->name))
                expect_static_parts(output, module_of(tensor), variant,
                                    variant->float_dtype == F32 ? 0x1p-23 : 0x1p-8);
        cr_assert_eq(number_of(output, Q_PROJ, "input_scale"),
                     number_of(output, K_PROJ, "input_scale"));
        cr_assert_eq(number_of(output, Q_PROJ, "input_offset"),
                     number_of(output, K_PROJ, "input_offset"));
        expect_success(REQUANT(EVAL("out", "--max-kl", "0.02")));
    }
}

Test(ascend_output, a_sharded_fp8_source_in_one_step)
{
    struct model *source = LLAMA(.is_fp8 = true, .is_sharded = true);

    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE("--format", "ascend", "--max-shard-size", "32K")));
    struct model *output = read_variant(variants, schemes);
    cr_assert_gt(output->shard, 1);
    cr_assert_null(json_at(output->config, "/quantization_config"));
    expect_codes(part_of(source, DOWN_PROJ, "weight"), output, variants);
}

Test(ascend_output, a_tied_head_is_stored_and_described)
{
    struct model *source = write_inputs(LLAMA(.is_tied = true));

    expect_success(REQUANT(QUANTIZE("--format", "ascend")));
    expect_cast(source->first, get_tensor(read_variant(variants, schemes), "lm_head.weight"), BF16);
}

Test(ascend_output, a_nested_language_model_is_described_in_full)
{
    struct model *source = LLAMA(0);

    EACH_TENSOR (tensor, source)
        tensor->name = text("language_model.%s", tensor->name);
    set_config(source, "/model_type", "'llava'");
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE("--format", "ascend")));
    get_tensor(read_variant(variants, schemes), "language_model.lm_head.weight");
}

static unsigned mode_of(const char *path)
{
    struct stat status;

    require(stat(path, &status) == 0, path);
    return status.st_mode & 0777;
}

Test(ascend_output, mindie_gets_its_modes_whatever_the_umask)
{
    static const mode_t masks[] = { 0, 077 };

    EACH (mask, masks) {
        start_case(text("umask %o", *mask));
        umask(*mask);
        write_model(LLAMA(0), "src");
        write_text("src/tokenizer_config.json", "{}");
        expect_success(REQUANT(QUANTIZE("--engine", "mindie")));
        cr_assert_eq(mode_of("out"), 0750);
        for (const char **name = list_files("out"); *name; name++)
            cr_assert_eq(mode_of(text("out/%s", *name)), 0640, "%s", *name);
        expect_success(REQUANT(LIST("quantize", "src", "other", "--engine", "vllm-ascend")));
        cr_assert_eq(mode_of("other/config.json"), 0666 & ~*mask);
    }
}

Test(ascend_output, a_ruined_static_layer_is_float_only_under_mindie)
{
    static const char *const cases[][2] = { { "mindie", "FLOAT" },
                                            { "vllm-ascend", "W8A8_DYNAMIC" } };
    struct model *source = LLAMA(0);

    /* One token drives a channel that nothing reads, and so sets the grid for all the others. */
    set_value(weight_of(source, "layers.0.input_layernorm"), 3, 1000);
    for (size_t row = 0; row < 64; row++) {
        set_value(part_of(source, Q_PROJ, "weight"), row * 64 + 3, 0);
        set_value(part_of(source, K_PROJ, "weight"), row / 2 * 64 + 3, 0);
        set_value(weight_of(source, "layers.0.self_attn.v_proj"), row / 2 * 64 + 3, 0);
    }
    for (size_t token = 0; token < 50; token++)
        set_value(source->first, token * 64 + 3, token == 7);
    write_inputs(source);
    EACH (item, cases) {
        struct run *run = REQUANT(SMOOTH("--method", "rtn", "--scheme", "w8a8-static", "--engine",
                                         (*item)[0], "--force"));
        expect_text(expect_success(run)->out, "  " K_PROJ "\n");
        json_object *description = read_json("out/" DESCRIPTION);
        cr_assert_str_eq(string_at(description, "/" Q_PROJ ".weight"), (*item)[1]);
        cr_assert_str_eq(string_at(description, "/" K_PROJ ".weight"), (*item)[1]);
        cr_assert_str_eq(string_at(description, "/model.layers.1.self_attn.q_proj.weight"), "W8A8");
    }
}

/* Layer 2 predicts further tokens. */
static struct model *make_deepseek(void)
{
    struct model *model = LLAMA(.layers = 3, .experts = 2);

    set_config(model, "/model_type", "'deepseek_v3'");
    set_config(model, "/num_hidden_layers", "2");
    return model;
}

Test(ascend_output, deepseek_states_its_attention_and_prediction_layer)
{
    write_foreign(make_foreign(make_deepseek(), "W8A8", "W8A8_DYNAMIC"), "src");
    expect_no_text(expect_success(REQUANT(QUANTIZE("--engine", "mindie")))->err, "unconfirmed");
    json_object *config = read_ascend("out")->config;
    cr_assert_str_eq(string_at(config, "/quantize"), "w8a8_dynamic");
    cr_assert_str_eq(string_at(config, "/mla_quantize"), "w8a8");
    cr_assert_str_eq(string_at(config, "/mtp_quantize"), "w8a8_dynamic");

    struct run *run =
        REQUANT(QUANTIZE("--engine", "mindie", "--skip", "model.layers.2.*", "--force"));
    expect_no_text(expect_success(run)->err, "unconfirmed");
    cr_assert_null(json_at(read_ascend("out")->config, "/mtp_quantize"));
    cr_assert_str_eq(
        string_at(read_json("out/" DESCRIPTION), "/model.layers.2.self_attn.o_proj.weight"),
        "FLOAT");
    EXPECT_REMARK(
        REQUANT(QUANTIZE("--engine", "mindie", "--skip", "model.layers.2.mlp.*", "--force")),
        "model.layers.2.mlp.experts", "unconfirmed");
}

Test(ascend_output, float_mla_projections_are_doubted_where_mindie_fuses_them)
{
    struct model *source = new_model(NULL);

    set_config(source, "/model_type", "'deepseek_v3'");
    set_config(source, "/hidden_size", "7168");
    add_random(source, "model.norm.weight", BF16, SHAPE(8));
    add_random(source, "model.layers.0.self_attn.q_b_proj.weight", BF16, SHAPE(8, 8));
    add_random(source, "model.layers.1.self_attn.q_b_proj.weight", BF16, SHAPE(8, 8));
    write_foreign(make_foreign(source, "W8A8", "W8A8"), "src");
    expect_no_text(
        expect_success(REQUANT(QUANTIZE("--engine", "mindie", "--skip", "*.1.*", "--dry-run")))
            ->err,
        "unconfirmed");
    EXPECT_REMARK(REQUANT(QUANTIZE("--engine", "mindie", "--skip", "*.1.*", "--dtype", "fp16")),
                  "1.self_attn.q_b_proj", "unconfirmed");
}

Test(ascend_output, qwen_moe_says_that_its_attention_is_dynamic)
{
    struct model *source = LLAMA(.experts = 2);

    set_config(source, "/model_type", "'qwen3_moe'");
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE("--engine", "mindie")));
    cr_assert_str_eq(string_at(read_variant(variants, schemes)->config, "/attn_quantize"),
                     "w8a8_dynamic");
}

Test(ascend_output, mindie_gets_the_older_spellings_of_config_keys)
{
    struct model *source = LLAMA(0);

    json_object_object_del(source->config, "torch_dtype");
    json_object_object_del(source->config, "rope_theta");
    set_config(source, "/dtype", "'bfloat16'");
    set_config(
        source, "/rope_parameters",
        "{'rope_type': 'yarn', 'factor': 4.0, 'rope_theta': 500.0, 'partial_rotary_factor': 0.5}");
    write_model(source, "src");
    expect_no_text(expect_success(REQUANT(CONVERT("--engine", "mindie")))->err, "rope_scaling");
    json_object *config = read_output("out")->config;
    cr_assert_str_eq(string_at(config, "/torch_dtype"), "bfloat16");
    cr_assert_eq(number_at(config, "/rope_theta"), 500);
    cr_assert_eq(number_at(config, "/partial_rotary_factor"), 0.5);
    expect_json(json_at(config, "/rope_scaling"),
                "{'type': 'yarn', 'rope_type': 'yarn', 'factor': 4.0, 'rope_theta': 500.0}");

    set_config(source, "/rope_parameters/truncate", "false");
    write_model(source, "src");
    EXPECT_REMARK(REQUANT(CONVERT("--engine", "mindie", "--force")), "rope_scaling.truncate");
}
