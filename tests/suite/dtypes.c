/* Which dtype each tensor gets, and the rounding on the way. */
#include <math.h>
#include <string.h>

#include "tests/support/expect.h"

#define ROUTER "model.layers.0.mlp.gate.weight"
#define ROUTER_BIAS "model.layers.0.mlp.gate.e_score_correction_bias"

SUITE(dtypes);

static const struct {
    const char *flag;
    enum dtype dtype;
} targets[] = { { "bf16", BF16 }, { "fp16", F16 }, { "fp32", F32 } };

/* From PyTorch 2.14: (codes.view(float8).float() * torch.tensor(0.0123)).to(dtype). */
Test(dtypes, fp8_gives_the_bits_that_pytorch_gives)
{
    static const struct {
        enum dtype dtype;
        uint8_t codes[7];
        uint32_t results[3][7];
    } cases[] = {
        { E4M3,
          { 0x80, 0x01, 0x07, 0x08, 0x39, 0xc5, 0x7e },
          { { 0x8000, 0x37ca, 0x3930, 0x394a, 0x3c63, 0xbd24, 0x40b0 },
            { 0x8000, 0x0193, 0x0983, 0x0a4c, 0x2316, 0xa91e, 0x4583 },
            { 0x80000000, 0x37c985f0, 0x39305532, 0x394985f0, 0x3c62b6ae, 0xbd23bcd3,
              0x40b05532 } } },
        { E5M2,
          { 0x80, 0x01, 0x03, 0x04, 0x39, 0xc5, 0x7b },
          { { 0x8000, 0x344a, 0x3517, 0x354a, 0x3bfc, 0xbd7c, 0x4430 },
            { 0x8000, 0x0003, 0x0009, 0x000d, 0x1fdf, 0xabdf, 0x6183 },
            { 0x80000000, 0x344985f0, 0x35172474, 0x354985f0, 0x3bfbe76c, 0xbd7be76c,
              0x44305532 } } },
    };

    EACH (item, cases) {
        struct model *source = new_model(BLOCK_FP8_RULES);
        struct encoding encoding = { item->dtype, F32, 128, 128, NULL };
        struct tensor *weight = add_encoded(source, "a.weight", encoding, SHAPE(1, 7));
        memcpy(weight->data, item->codes, sizeof item->codes);
        fill(weight->scale, 0.0123);
        write_model(source, "src");
        EACH (target, targets) {
            expect_success(REQUANT(CONVERT("--force", "--dtype", target->flag)));
            struct tensor *found = expect_converted(source, "out", target->dtype)->first;
            for (size_t i = 0; i < COUNT_OF(item->codes); i++)
                cr_assert_eq(load_code(found->dtype, found->data, i),
                             item->results[target - targets][i]);
        }
    }
}

Test(dtypes, f32_and_integer_tensors_keep_their_bytes)
{
    struct model *source = LLAMA(.is_fp8 = true);
    struct tensor *bias = add_random(source, ROUTER_BIAS, F32, SHAPE(256));

    for (size_t i = 0; i < 256; i++)
        set_value(bias, i, 6.8 + 0.3 * (double)i / 256);
    add_random(source, ROUTER, F32, SHAPE(4, 64));
    add_random(source, "model.layers.0.A_log", F32, SHAPE(5));
    add_random(source, "position_ids", I64, SHAPE(1, 9));
    add_random(source, "mask", U8, SHAPE(3, 3));
    add_random(source, "half", F16, SHAPE(3));
    add_random(source, "scalar", BF16, SCALAR);
    add_random(source, "nothing", BF16, SHAPE(0, 4));
    check_quantize(source, PROJECTIONS);
    EACH (target, targets) {
        expect_success(REQUANT(CONVERT("--force", "--dtype", target->flag)));
        expect_converted(source, "out", target->dtype);
    }
}

Test(dtypes, a_float32_model_is_narrowed_except_for_its_routers)
{
    struct model *source = LLAMA(.layers = 1, .experts = 2, .dtype = F32);

    add_random(source, ROUTER_BIAS, F32, SHAPE(2));
    write_model(source, "src");
    expect_success(REQUANT(CONVERT()));
    struct model *output = read_output("out");
    EACH_TENSOR (tensor, source)
        expect_cast(tensor, get_tensor(output, tensor->name),
                    matches("*.gate.*", tensor->name) ? F32 : BF16);
    cr_assert_str_eq(string_at(output->config, "/torch_dtype"), "bfloat16");
}

Test(dtypes, the_default_is_the_sources_16_bit_dtype)
{
    struct model *source = LLAMA(.dtype = F16, .is_fp8 = true);

    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE()));
    expect_quantized(source, "out", "w8a8", F16, PROJECTIONS);

    write_text("src/config.json", "{}");
    expect_success(REQUANT(CONVERT("--force")));
    expect_converted(source, "out", F16);
}

Test(dtypes, dtype_beats_torch_dtype)
{
    struct model *source = LLAMA(0);

    set_config(source, "/dtype", "'float16'");
    write_model(source, "src");
    expect_success(REQUANT(CONVERT()));
    expect_converted(source, "out", F16);
}

Test(dtypes, fp16_overflow_is_an_error_from_the_first_value_that_rounds_to_infinity)
{
    static const double scales[] = { 200, 65520.0 / 448 };
    struct model *source = new_model(BLOCK_FP8_RULES);
    struct tensor *weight = add_encoded(source, "a.weight", BLOCK_FP8, SHAPE(2, 50));

    set_value(weight, 99, -448);
    EACH (scale, scales) {
        fill(weight->scale, *scale);
        write_model(source, "src");
        EXPECT_REFUSAL(REQUANT(CONVERT("--dtype", "fp16")), "a.weight", "overflows FP16",
                       "--dtype bf16");
        expect_unfinished("out");
    }
    fill(weight->scale, 65519.0 / 448);
    write_model(source, "src");
    expect_success(REQUANT(CONVERT("--dtype", "fp16")));
    cr_assert_eq(value_at(expect_converted(source, "out", F16)->first, 99), -65504);
}

Test(dtypes, nan_and_infinity_are_carried_over_with_a_warning_for_each_tensor)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    set_value(add_encoded(source, "fp8.weight", BLOCK_FP8, SHAPE(3, 40)), 17, NAN);
    set_value(add_random(source, "cast", F16, SHAPE(40)), 39, -INFINITY);
    set_value(add_random(source, "copied", BF16, SHAPE(40)), 0, NAN);
    add_random(source, "sound", BF16, SHAPE(40));
    write_model(source, "src");
    struct run *run =
        EXPECT_REMARK(REQUANT(CONVERT()), "fp8.weight holds NaN", "cast holds", "copied holds");
    expect_no_text(run->err, "sound");
    expect_converted(source, "out", BF16);
}
