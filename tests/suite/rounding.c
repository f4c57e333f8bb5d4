/* The three schemes: codes, scales and their description. */
#include <math.h>

#include "tests/support/expect.h"

#define WEIGHT "model.layers.0.mlp.down_proj.weight"
#define VALUES(type, strategy, dynamic)                                             \
    "{'num_bits': 8, 'type': '" type "', 'symmetric': true, 'strategy': '" strategy \
    "', 'dynamic': " dynamic "}"

SUITE(rounding);

static const char *const schemes[] = { "w8a8", "w8a16", "fp8" };

static void check_every_scheme(const struct model *source)
{
    EACH (scheme, schemes) {
        start_case(*scheme);
        write_model(source, "src");
        expect_success(REQUANT(QUANTIZE("--scheme", *scheme)));
        expect_quantized(source, "out", *scheme, BF16, PROJECTIONS);
        expect_success(REQUANT(QUANTIZE("--scheme", *scheme, "--dtype", "fp16", "--force")));
        expect_quantized(source, "out", *scheme, F16, PROJECTIONS);
    }
}

Test(rounding, from_bf16)
{
    check_every_scheme(LLAMA(.intermediate = 99, .is_sharded = true));
}

Test(rounding, from_fp8)
{
    check_every_scheme(LLAMA(.intermediate = 130, .is_fp8 = true));
}

Test(rounding, from_f32_and_fp16_weights)
{
    struct model *source = new_model(NULL);

    add_random(source, "a.up_proj.weight", F32, SHAPE(7, 45));
    add_random(source, "b.up_proj.weight", F16, SHAPE(7, 45));
    check_every_scheme(source);
}

Test(rounding, rows_of_zeros_and_of_tiny_values)
{
    static const double factors[] = { 0, -0.0, 1e-3, 1e-5, 1e-7, 1e-20, 1e-37, 1e-42, 2e5 };
    struct model *source = new_model(NULL);
    struct tensor *weight = add_random(source, WEIGHT, F32, SHAPE(COUNT_OF(factors), 40));

    for (size_t i = 0; i < element_count(weight->shape); i++)
        set_value(weight, i, value_at(weight, i) * factors[i / 40]);
    check_every_scheme(source);
}

Test(rounding, ties_go_to_the_even_code)
{
    static const double values[] = { 127, -127, 0.5, 1.5, 2.5, -0.5, -1.5, 126.5 };
    static const int8_t codes[] = { 127, -127, 0, 2, 2, 0, -2, 126 };
    struct model *source = new_model(NULL);
    struct tensor *weight = add_random(source, WEIGHT, BF16, SHAPE(1, COUNT_OF(values)));

    for (size_t i = 0; i < COUNT_OF(values); i++)
        set_value(weight, i, values[i]);
    struct model *output = check_quantize(source, PROJECTIONS);
    cr_assert_arr_eq(get_tensor(output, WEIGHT)->data, codes, sizeof codes);
    cr_assert_eq(value_at(get_tensor(output, WEIGHT "_scale"), 0), 1);
}

Test(rounding, a_weight_that_is_not_finite_is_refused)
{
    static const struct {
        bool is_fp8;
        double value;
    } cases[] = { { false, NAN }, { false, -INFINITY }, { true, NAN } };

    EACH (item, cases) {
        start_case(text("%g", item->value));
        struct model *source = LLAMA(.is_fp8 = item->is_fp8);
        set_value(get_tensor(source, WEIGHT), 5 * 96 + 95, item->value);
        write_model(source, "src");
        EXPECT_REFUSAL(REQUANT(QUANTIZE()), "src/model.safetensors", WEIGHT, "NaN", "row 5");
        expect_unfinished("out");
    }
}

Test(rounding, a_weight_beyond_fp16_is_refused_for_an_fp16_model)
{
    struct model *source = LLAMA(0);

    set_value(get_tensor(source, WEIGHT), 3, 1e6);
    write_model(source, "src");
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--dtype", "fp16")), WEIGHT, "overflows FP16");
    expect_unfinished("out");
}

Test(rounding, the_config_describes_the_scheme)
{
    static const struct {
        const char *scheme, *format, *weights, *activations;
    } cases[] = {
        { "w8a8", "int", VALUES("int", "channel", "false"), VALUES("int", "token", "true") },
        { "w8a16", "pack", VALUES("int", "channel", "false"), "null" },
        { "fp8", "float", VALUES("float", "channel", "false"), VALUES("float", "token", "true") },
    };

    write_model(LLAMA(.is_fp8 = true), "src");
    EACH (item, cases) {
        expect_success(REQUANT(QUANTIZE("--scheme", item->scheme, "--force")));
        expect_json(json_at(read_json("out/config.json"), "/quantization_config"),
                    text("{'quant_method': 'compressed-tensors', 'format': '%s-quantized', "
                         "'quantization_status': 'compressed', 'ignore': ['lm_head'], "
                         "'config_groups': {'group_0': {'targets': ['Linear'], 'weights': %s, "
                         "'input_activations': %s}}}",
                         item->format, item->weights, item->activations));
    }
}
