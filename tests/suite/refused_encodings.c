/* Sources whose numbers cannot be trusted, or are in a form that is not read. */
#include <math.h>

#include "tests/support/expect.h"

#define MODULE "model.layers.0.mlp.down_proj"
#define WEIGHT MODULE ".weight"

SUITE(refused_encodings);

Test(refused_encodings, dialects_by_name)
{
    static const struct {
        const char *rules, *phrase;
    } cases[] = {
        { "{'quant_method': 'awq', 'bits': 4}", "awq" },
        { "{'quant_method': 'gptq', 'bits': 4}", "gptq" },
        { "{'quant_method': 'mxfp4'}", "mxfp4" },
        { "{'quant_method': 'bitsandbytes'}", "bitsandbytes" },
        { "{'quant_method': 'never-heard-of'}", "never-heard-of" },
        { "{'quant_method': 'modelopt', 'quant_algo': 'NVFP4'}", "NVFP4" },
        { "{'quant_method': 'fp8', 'expert_dtype': 'fp4'}", "4-bit experts" },
        { "{'quant_method': 'compressed-tensors', 'format': 'pack-quantized', "
          "'config_groups': {'g': {'weights': {'num_bits': 4}}}}",
          "4-bit weights (pack-quantized)" },
        { "{'quant_method': 'compressed-tensors', 'transform_config': {'config_groups': {}}}",
          "transform_config" },
        { "{'quant_method': 'compressed-tensors', 'sparsity_config': {'format': 'sparse-24'}}",
          "sparse-24" },
        { "{'bits': 4, 'group_size': 64}", "no quant_method" },
        { "{'quant_method': 'fp8', 'weight_block_size': [0, 128]}", "weight_block_size" },
        { "{'quant_method': 'fp8', 'weight_block_size': '128'}", "weight_block_size" },
    };
    struct model *source = LLAMA(0);

    EACH (item, cases) {
        set_config(source, "/quantization_config", item->rules);
        write_model(source, "src");
        EXPECT_EARLY_REFUSAL(CONVERT(), "src/config.json", item->phrase);
        EXPECT_EARLY_REFUSAL(QUANTIZE(), "src/config.json", item->phrase);
    }
}

Test(refused_encodings, dialects_described_beside_the_config)
{
    static const char *const cases[][2] = { { "quantize_config.json", "gptq" },
                                            { "hf_quant_config.json", "NVFP4" } };

    EACH (item, cases) {
        start_case((*item)[0]);
        write_model(LLAMA(0), "src");
        write_text(text("src/%s", (*item)[0]),
                   requoted("{'quantization': {'quant_algo': 'NVFP4'}}"));
        EXPECT_EARLY_REFUSAL(CONVERT(), (*item)[0], (*item)[1]);
    }
}

Test(refused_encodings, foreign_tensors_that_no_config_announces)
{
    static const struct {
        const char *name;
        enum dtype dtype;
    } cases[] = { { MODULE ".qweight", I32 },
                  { MODULE ".weight_packed", U8 },
                  { MODULE ".weight_scale_2", F32 },
                  { "mlp.experts.down_proj_blocks", U8 } };

    EACH (item, cases) {
        struct model *source = new_model(NULL);
        add_random(source, item->name, item->dtype, SHAPE(4, 4));
        write_model(source, "src");
        EXPECT_EARLY_REFUSAL(CONVERT(), item->name, "not supported");
    }
}

Test(refused_encodings, fp4_in_bytes)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_encoded(source, WEIGHT, (struct encoding){ I8, E8M0, 1, 16, "scale" }, SHAPE(4, 32));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), WEIGHT, "4-bit");
}

Test(refused_encodings, fnuz_and_sub_byte_dtypes)
{
    write_raw_shard("src",
                    requoted("{'w':{'dtype':'F8_E4M3FNUZ','shape':[4],'data_offsets':[0,4]}}"), 4);
    EXPECT_EARLY_REFUSAL(CONVERT(), "tensor w", "FNUZ");
    write_raw_shard("src", requoted("{'w':{'dtype':'F4','shape':[8],'data_offsets':[0,4]}}"), 4);
    EXPECT_EARLY_REFUSAL(CONVERT(), "tensor w", "4-bit");
}

Test(refused_encodings, fp8_without_a_scale)
{
    struct model *source = LLAMA(.is_fp8 = true);

    add_random(source, "extra.weight", E4M3, SHAPE(4, 4));
    add_random(source, "other", E5M2, SHAPE(4));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), "src/model.safetensors", "extra.weight", "other", "no scale");
}

Test(refused_encodings, a_scale_beside_a_float_weight)
{
    struct model *source = LLAMA(0);

    add_random(source, WEIGHT "_scale_inv", F32, SHAPE(1, 1));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), WEIGHT "_scale_inv", "no FP8 or INT8 weight");
}

Test(refused_encodings, two_scales)
{
    struct model *source = LLAMA(.is_fp8 = true);

    add_random(source, WEIGHT "_scale", F32, SCALAR);
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), WEIGHT, "two scales");
}

Test(refused_encodings, wrong_scale_grids)
{
    const struct shape grids[] = { SHAPE(4, 2), SHAPE(2, 5), SHAPE(10),     SHAPE(1, 1),
                                   SHAPE(9, 4), SHAPE(0),    SHAPE(5, 2, 1) };

    EACH (grid, grids) {
        struct model *source = new_model(BLOCK_FP8_RULES);
        add_hole(source, WEIGHT, E4M3, SHAPE(576, 256));
        add_random(source, WEIGHT "_scale_inv", F32, *grid);
        write_model(source, "src");
        EXPECT_EARLY_REFUSAL(CONVERT(), WEIGHT "_scale_inv", "[576, 256]", "[5, 2]");
    }
}

Test(refused_encodings, an_integer_scale)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_random(source, WEIGHT, E4M3, SHAPE(4, 4));
    add_random(source, WEIGHT "_scale_inv", I32, SHAPE(1, 1));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), WEIGHT "_scale_inv", "I32");
}

Test(refused_encodings, a_scale_that_is_not_finite)
{
    static const double values[] = { NAN, INFINITY };
    struct model *source = LLAMA(.is_fp8 = true);

    EACH (value, values) {
        fill(get_tensor(source, WEIGHT)->scale, *value);
        write_model(source, "src");
        EXPECT_REFUSAL(REQUANT(CONVERT()), WEIGHT "_scale_inv", "NaN or infinity");
        expect_unfinished("out");
    }
}
