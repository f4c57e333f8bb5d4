/* Sources whose numbers cannot be trusted, or are in a form that is not read. */
#include <math.h>

#include "tests/support/expect.h"

#define MODULE "model.layers.0.mlp.down_proj"
#define WEIGHT MODULE ".weight"
#define QUARK(weight, rest) \
    "{'quant_method': 'quark', 'global_quant_config': {'weight': " weight "}" rest "}"
#define GPTQ(settings) "{'quant_method': 'gptq', 'group_size': 32, " settings "}"
#define QUARK_FP8(qscheme) "{'dtype': 'fp8_e4m3', 'qscheme': " qscheme "}"

SUITE(refused_encodings);

Test(refused_encodings, dialects_by_name)
{
    static const struct {
        const char *rules, *phrase;
    } cases[] = {
        { "{'quant_method': 'awq', 'bits': 4}", "awq quantization with group_size null" },
        { "{'quant_method': 'awq', 'bits': 8, 'group_size': 64}", "bits 8" },
        { "{'quant_method': 'awq', 'bits': 4, 'group_size': 64, 'version': 'gemv'}", "gemv" },
        { "{'quant_method': 'awq', 'bits': 4, 'group_size': 64, 'backend': 'llm-awq'}", "llm-awq" },
        { GPTQ("'bits': 3"), "bits 3" },
        { GPTQ("'bits': 4, 'checkpoint_format': 'marlin'"), "marlin" },
        { GPTQ("'bits': 4, 'is_marlin_format': true"), "is_marlin_format" },
        { GPTQ("'bits': 4, 'rotation': 'hadamard'"), "rotation" },
        { GPTQ("'bits': 4, 'dynamic': {'+:.*': {'bits': 2}}"), "bits 2" },
        { "{'quant_method': 'bitsandbytes'}", "bitsandbytes" },
        { "{'quant_method': 'never-heard-of'}", "never-heard-of" },
        { "{'quant_method': 'modelopt', 'quant_algo': 'NVFP4_AWQ'}", "NVFP4_AWQ" },
        { "{'quant_method': 'modelopt', 'quant_algo': 'MIXED_PRECISION', "
          "'quantized_layers': {'a': {'quant_algo': 'FP8'}, 'b': {'quant_algo': 'W4A8_AWQ'}}}",
          "W4A8_AWQ" },
        { "{'quant_method': 'fp8', 'expert_dtype': 'int4'}", "expert_dtype \"int4\"" },
        { "{'quant_method': 'compressed-tensors', 'format': 'pack-quantized', "
          "'config_groups': {'g': {'weights': {'num_bits': 3}}}}",
          "3-bit weights" },
        { "{'quant_method': 'compressed-tensors', 'config_groups': {'g': {'weights': {'num_bits': "
          "2.0}}}}",
          "2-bit weights" },
        { "{'quant_method': 'compressed-tensors', 'transform_config': {'config_groups': {}}}",
          "transform_config" },
        { "{'quant_method': 'compressed-tensors', 'sparsity_config': {'format': 'sparse-24'}}",
          "sparse-24" },
        { "{'quant_method': 'blockwise_int8'}", "weight_block_size" },
        { "{'quant_method': 'w8a8_int8', 'config_groups': {'g': {'weights': {'num_bits': 4}}}}",
          "not 8-bit" },
        { "{'quant_method': 'quark'}", "no global_quant_config" },
        { QUARK("{'dtype': 'int8'}", ""), "dtype \"int8\"" },
        { QUARK("[{}, {}]", ""), "several stages" },
        { QUARK(QUARK_FP8("'per_group'"), ""), "per_group" },
        { QUARK(QUARK_FP8("'per_channel', 'ch_axis': 1"), ""), "ch_axis 1" },
        { QUARK("null, 'bias': {}", ""), "biases" },
        { QUARK("null", ", 'layer_quant_config': {'*up_proj': {'weight': {'dtype': 'fp4'}}}"),
          "fp4" },
        { QUARK("null", ", 'export': {'weight_format': 'fake_quantized'}"), "fake_quantized" },
        { QUARK("null", ", 'algo_config': [{'name': 'rotation'}]"), "rotation" },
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
                                            { "hf_quant_config.json", "NVFP4_SVD" } };

    EACH (item, cases) {
        start_case((*item)[0]);
        write_model(LLAMA(0), "src");
        write_text(text("src/%s", (*item)[0]),
                   requoted("{'quantization': {'quant_algo': 'NVFP4_SVD'}}"));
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

Test(refused_encodings, fp4_that_no_config_announces)
{
    struct model *source = new_model(NULL);

    add_encoded(source, WEIGHT, (struct encoding){ I8, E8M0, 1, 16, "scale" }, SHAPE(4, 32));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), WEIGHT, "4-bit");
}

/* Such as an Ascend folder without its description, or ChatGLM's, whose bytes may hold two codes.
 */
Test(refused_encodings, int8_that_is_not_sglangs)
{
    static const struct {
        const char *rules, *extra;
        int scale_rank;
    } cases[] = { { NULL, MODULE ".weight_offset", 2 },
                  { NULL, MODULE ".input_scale", 2 },
                  { NULL, "norm.weight", 1 },
                  { BLOCK_FP8_RULES, "norm.weight", 2 },
                  { "{'quant_method': 'w8a8_int8'}", WEIGHT "_zero_point", 2 } };

    EACH (item, cases) {
        struct model *source = new_model(item->rules);
        add_encoded(source, WEIGHT, (struct encoding){ I8, F32, 1, 0, "weight_scale" }, SHAPE(4, 8))
            ->scale->shape.rank = item->scale_rank;
        add_random(source, item->extra, F32, SHAPE(4, 1));
        write_model(source, "src");
        EXPECT_EARLY_REFUSAL(CONVERT(), WEIGHT, "INT8 outside", "if there are any");
    }
}

Test(refused_encodings, pieces_that_share_several_scales)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_random(source, "table.shard_0.weight", E4M3, SHAPE(4, 8));
    add_random(source, "table.weight_scale", F32, SHAPE(4, 1));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), "table.weight_scale", "not one number");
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
    EXPECT_EARLY_REFUSAL(CONVERT(), "src/model.safetensors", "extra.weight", "other", "no scale",
                         "dequantize");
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
    EXPECT_EARLY_REFUSAL(CONVERT(), WEIGHT, "two scales", "remove the one");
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
        EXPECT_REFUSAL(REQUANT(CONVERT()), WEIGHT "_scale_inv", "NaN or infinity", "checksum");
        expect_unfinished("out");
    }
}
