/* Reading Ascend folders, and repacking INT8 from one format to another. */
#include "tests/support/ascend.h"

SUITE(ascend_sources);

static const enum dtype dtypes[] = { BF16, F16 };

static struct foreign make_source(enum dtype dtype, const char *type)
{
    return make_foreign(as_qwen2(LLAMA(.layers = 1, .dtype = dtype)), type, type);
}

Test(ascend_sources, each_type_converts_to_floats)
{
    static const char *const types[] = { "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16" };

    EACH (dtype, dtypes)
        EACH (type, types) {
            start_case(text("%s %s", *type, dtype_name(*dtype)));
            struct foreign source = make_source(*dtype, *type);
            set_config(source.model, "/quantize", "'w8a8'");
            write_foreign(source, "src");
            expect_success(REQUANT(CONVERT()));
            cr_assert_null(
                json_at(expect_converted(source.model, "out", *dtype)->config, "/quantize"));
            cr_assert(!exists("out/" DESCRIPTION));
        }
}

Test(ascend_sources, the_legacy_layout_is_read)
{
    struct foreign source = make_source(F16, "W8A8");

    set_config(source.model, "/quantization_config", "{'w_bit': 8, 'a_bit': 8, 'group_size': 0}");
    write_foreign(source, "src");
    move_file("src/" DESCRIPTION, "src/quant_model_description_w8a8.json");
    move_file("src/quant_model_weights.safetensors", "src/quant_model_weight_w8a8.safetensors");
    expect_success(REQUANT(CONVERT()));
    expect_converted(source.model, "out", F16);
    cr_assert(!exists("out/quant_model_description_w8a8.json"));
}

Test(ascend_sources, weight_offsets_are_subtracted)
{
    struct foreign source = make_source(BF16, "W8A16");
    struct tensor *weight = part_of(source.model, DOWN_PROJ, "weight");

    weight->zero_point = part_of(source.model, DOWN_PROJ, "weight_offset");
    set_value(weight->zero_point, 2, -17);
    write_foreign(source, "src");
    expect_success(REQUANT(CONVERT()));
    expect_converted(source.model, "out", BF16);

    /* The codes of that row cannot be kept without their offset. */
    expect_success(REQUANT(QUANTIZE("--format", "ascend", "--force")));
    struct model *output = read_ascend("out");
    double scale = value_at(part_of(output, DOWN_PROJ, "weight_scale"), 2);
    for (size_t i = 2 * weight->shape.dims[1]; i < 3 * weight->shape.dims[1]; i++)
        cr_assert_float_eq(value_at(part_of(output, DOWN_PROJ, "weight"), i) * scale,
                           weight_at(weight, i), 0.51 * scale);
}

Test(ascend_sources, other_types_are_refused)
{
    static const char *const types[] = { "W4A4_DYNAMIC", "W4A8_MXFP", "W8A8SC", "W8A8_MXFP8" };

    EACH (type, types) {
        struct foreign source = make_source(BF16, "W8A8_DYNAMIC");
        set_type(source, DOWN_PROJ ".weight", *type);
        write_foreign(source, "src");
        EXPECT_EARLY_REFUSAL(CONVERT(), *type, DOWN_PROJ, "not supported");
    }
}

Test(ascend_sources, a_shifted_norm_is_refused)
{
    struct foreign source = make_source(BF16, "W8A8");

    add_random(source.model, "model.layers.0.input_layernorm.bias", BF16, SHAPE(64));
    write_foreign(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), "input_layernorm.bias", "asymmetric smoothing");
}

static void expect_same_codes(const struct tensor *weight, const struct model *output)
{
    const char *module = module_of(weight);
    struct tensor *packed = find_tensor(output, text("%s.weight_packed", module));
    struct tensor *codes = packed ? packed : part_of(output, module, "weight");
    struct tensor *scales = part_of(output, module, "weight_scale");

    for (size_t i = 0; i < element_count(weight->shape); i++)
        if (codes->data[i] != (weight->data[i] ^ (packed ? 0x80 : 0)))
            cr_assert_fail("%s%s: code %zu changed", current_case(), module, i);
    for (size_t row = 0; row < weight->shape.dims[0]; row++)
        cr_assert_eq(value_at(scales, row), value_at(weight->scale, row), "%s%s", current_case(),
                     module);
}

/* The last folder has every tensor of the first, with the same values. */
static void expect_round_trip(const struct model *source, const struct model *output)
{
    EACH_TENSOR (tensor, source) {
        struct tensor *found = get_tensor(output, tensor->name);
        for (size_t i = 0; i < element_count(tensor->shape); i++)
            if (value_at(found, i) != value_at(tensor, i))
                cr_assert_fail("%s%s[%zu] is %g, not %g", current_case(), tensor->name, i,
                               value_at(found, i), value_at(tensor, i));
    }
}

static void check_repacking(enum dtype dtype, const char *type, const char *in_config)
{
    /* Every ordered pair of formats. */
    static const char *const formats[] = { "compressed-tensors", "ascend-legacy",      "ascend",
                                           "ascend-legacy",      "compressed-tensors", "ascend" };
    struct foreign source = make_source(dtype, type);
    struct model *output = NULL;

    write_foreign(source, "src");
    EACH (format, formats) {
        EXPECT_REMARK(REQUANT(LIST("quantize", "src", "out", "--format", *format)), "repacked");
        output = matches("ascend", *format) ? read_ascend("out")
                 : matches("*legacy", *format)
                     ? read_output_named("out", text("quant_model_weight_%s", in_config), false)
                     : read_output("out");
        EACH_TENSOR (tensor, source.model)
            if (tensor->scale)
                expect_same_codes(tensor, output);
        remove_tree("src");
        move_file("out", "src");
    }
    cr_assert_str_eq(string_at(output->config, "/quantize"), in_config);
    expect_round_trip(source.model, output);
}

Test(ascend_sources, repacking_keeps_the_codes_in_every_direction)
{
    static const char *const types[][2] = { { "W8A8", "w8a8" },
                                            { "W8A8_DYNAMIC", "w8a8_dynamic" },
                                            { "W8A16", "w8a16" } };

    EACH (dtype, dtypes)
        EACH (type, types) {
            start_case(text("%s %s", (*type)[0], dtype_name(*dtype)));
            check_repacking(*dtype, (*type)[0], (*type)[1]);
        }
}

Test(ascend_sources, repacking_for_a_310p_changes_the_type_of_deq_scale)
{
    struct foreign source = make_source(BF16, "W8A8");

    write_foreign(source, "src");
    expect_success(REQUANT(QUANTIZE("--device", "310P")));
    struct model *output = read_ascend("out");
    struct tensor *deq = part_of(output, Q_PROJ, "deq_scale");
    expect_same_codes(part_of(source.model, Q_PROJ, "weight"), output);
    cr_assert_eq(deq->dtype, I64);
    cr_assert_eq(deq_scale_at(deq, 9), deq_scale_at(part_of(source.model, Q_PROJ, "deq_scale"), 9));
}

Test(ascend_sources, eval_rounds_inputs_by_the_stored_grid)
{
    struct foreign source = make_source(F16, "W8A8");

    write_foreign(source, "coded");
    write_ids(3, 40);
    expect_success(REQUANT(LIST("convert", "coded", "src")));
    expect_success(REQUANT(EVAL("coded", "--max-kl", "0.02")));
    fill(part_of(source.model, DOWN_PROJ, "input_offset"), 127); /* clips all that is positive */
    write_foreign(source, "coded");
    struct run *run = REQUANT(EVAL("coded", "--max-kl", "0.02"));
    cr_assert_eq(run->status, 1);
    expect_text(run->err, "coded: its KL");
}
