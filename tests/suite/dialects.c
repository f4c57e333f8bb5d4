/* Every way of storing 8-bit weights that is read. */
#include "tests/support/expect.h"

#define WEIGHT "model.layers.0.mlp.down_proj.weight"
#define FP8(rest) "{'quant_method': 'fp8', " rest "}"
#define COMPRESSED(format, weights)                                                    \
    "{'quant_method': 'compressed-tensors', 'format': '" format "', 'config_groups': " \
    "{'group_0': {'targets': ['Linear'], 'weights': {'num_bits': 8, " weights "}}}}"
#define QUARK(weight)                                                                           \
    "{'quant_method': 'quark', 'global_quant_config': {'weight': {'dtype': 'fp8_e4m3', " weight \
    "}}}"
#define ROW_INT8 ((struct encoding){ I8, F32, 1, 0, "weight_scale" })

SUITE(dialects);

/* INT8 rows keep their codes, which ascend_sources.c checks. Other INT8 keeps its scheme unless
 * one is named. */
static void check_both_commands(const struct model *source)
{
    struct encoding encoding = source->first->encoding;

    check_convert(source);
    if (encoding.dtype != I8) {
        check_quantize(source, PROJECTIONS);
    } else if (encoding.block_cols) {
        expect_success(REQUANT(QUANTIZE("--scheme", "w8a8", "--force")));
        expect_quantized(source, "out", "w8a8", BF16, PROJECTIONS);
    }
}

/* Both axes of the weight end in a short block. */
Test(dialects, each_dialect_and_scale_layout)
{
    const struct {
        const char *name, *rules;
        struct encoding encoding;
        int scale_rank; /* below 2, the grid loses its last axes */
    } cases[] = {
        { "DeepSeek V3", BLOCK_FP8_RULES, BLOCK_FP8, 2 },
        { "BF16 scales", BLOCK_FP8_RULES, { E4M3, BF16, 128, 128, NULL }, 2 },
        { "FP16 scales", BLOCK_FP8_RULES, { E4M3, F16, 128, 128, NULL }, 2 },
        { "E5M2", BLOCK_FP8_RULES, { E5M2, F32, 128, 128, NULL }, 2 },
        { "DeepSeek V4", BLOCK_FP8_RULES, { E4M3, E8M0, 128, 128, "scale" }, 2 },
        { "DeepSeek V4.1",
          FP8("'weight_block_size': [32, 32]"),
          { E4M3, E8M0, 32, 32, "scale" },
          2 },
        { "Engram", FP8("'weight_block_size': [32, 32]"), { E4M3, E8M0, 1, 32, "scale" }, 2 },
        { "oblong", FP8("'weight_block_size': [64, 48]"), { E4M3, F32, 64, 48, NULL }, 2 },
        { "Ministral", FP8("'weight_block_size': null"), { E4M3, BF16, 0, 0, NULL }, 0 },
        { "AutoFP8", FP8("'ignored_layers': []"), { E4M3, F32, 0, 0, "weight_scale" }, 0 },
        { "Mistral native", NULL, { E4M3, F32, 0, 0, "qscale_weight" }, 1 },
        { "config entry deleted", NULL, BLOCK_FP8, 2 },
        { "flat row scales", FP8("'fmt': 'e4m3'"), { E4M3, F32, 1, 0, "weight_scale" }, 1 },
        { "MXFP8", "{'quant_method': 'mxfp8'}", { E4M3, U8, 1, 32, NULL }, 2 },
        { "FBGEMM", "{'quant_method': 'fbgemm_fp8'}", { E4M3, F32, 1, 0, "weight_scale" }, 2 },
        { "ModelOpt",
          "{'quant_method': 'modelopt', 'quant_algo': 'FP8'}",
          { E4M3, F32, 0, 0, "weight_scale" },
          0 },
        { "Quark tensor",
          QUARK("'qscheme': 'per_tensor'"),
          { E4M3, F32, 0, 0, "weight_scale" },
          0 },
        { "Quark channel",
          QUARK("'qscheme': 'per_channel', 'ch_axis': 0"),
          { E4M3, BF16, 1, 0, "weight_scale" },
          1 },
        { "Quark block",
          QUARK("'qscheme': 'per_block', 'block_size': [64, 128]"),
          { E4M3, F32, 64, 128, "weight_scale" },
          2 },
        { "SGLang rows", "{'quant_method': 'w8a8_int8'}", ROW_INT8, 2 },
        { "SGLang rows, by its flag alone", NULL, ROW_INT8, 2 },
        { "SGLang blocks",
          "{'quant_method': 'blockwise_int8', 'weight_block_size': [64, 128]}",
          { I8, F32, 64, 128, NULL },
          2 },
        { "FP8 tensor",
          COMPRESSED("naive-quantized", "'strategy': 'tensor'"),
          { E4M3, BF16, 0, 0, "weight_scale" },
          1 },
        { "FP8 channel",
          COMPRESSED("float-quantized", "'strategy': 'channel'"),
          { E4M3, BF16, 1, 0, "weight_scale" },
          2 },
        { "FP8 block",
          COMPRESSED("float-quantized", "'strategy': 'block', 'block_structure': [128, 64]"),
          { E4M3, F32, 128, 64, "weight_scale" },
          2 },
        { "FP8 microscaled",
          COMPRESSED("mxfp8-quantized", "'strategy': 'group', 'group_size': 32"),
          { E4M3, U8, 1, 32, "weight_scale" },
          2 },
        { "INT8 channel",
          COMPRESSED("int-quantized", "'strategy': 'channel'"),
          { I8, F16, 1, 0, "weight_scale" },
          2 },
        { "INT8 group",
          COMPRESSED("int-quantized", "'strategy': 'group', 'group_size': 64"),
          { I8, BF16, 1, 64, "weight_scale" },
          2 },
    };

    EACH (item, cases) {
        start_case(item->name);
        struct model *source = new_model(item->rules);
        add_encoded(source, WEIGHT, item->encoding, SHAPE(150, 270))->scale->shape.rank =
            item->scale_rank;
        check_both_commands(source);
    }
}

/* 1000 / 8 is 125, which is not the block size. */
Test(dialects, block_size_is_not_derived_from_shapes)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_encoded(source, "a.down_proj.weight", BLOCK_FP8, SHAPE(576, 256));
    add_encoded(source, "b.down_proj.weight", BLOCK_FP8, SHAPE(1000, 128));
    add_encoded(source, "c.down_proj.weight", BLOCK_FP8, SHAPE(1, 1));
    check_both_commands(source);
}

Test(dialects, scales_in_earlier_and_later_shards)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_encoded(source, "a.down_proj.weight", BLOCK_FP8, SHAPE(130, 140))->scale->shard = 2;
    source->shard = 1;
    add_random(source, "norm.weight", BF16, SHAPE(8));
    source->shard = 2;
    add_encoded(source, "b.down_proj.weight", BLOCK_FP8, SHAPE(130, 140))->scale->shard = 0;
    check_both_commands(source);
}

Test(dialects, a_shard_of_scales_alone_yields_no_empty_shard)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_encoded(source, WEIGHT, BLOCK_FP8, SHAPE(130, 140))->scale->shard = 1;
    source->shard = 1;
    cr_assert_eq(check_convert(source)->shard, 0);
}

Test(dialects, pieces_that_share_a_scale)
{
    struct model *source = new_model(BLOCK_FP8_RULES);
    struct tensor *first = add_encoded(source, "ngram_embedding.shard_0.weight",
                                       (struct encoding){ E4M3, BF16, 0, 0, NULL }, SHAPE(130, 16));

    first->scale->name = "ngram_embedding.weight_scale";
    first->scale->shape = SHAPE(1);
    source->shard = 1;
    struct tensor *second =
        add_random(source, "ngram_embedding.shard_1.weight", E4M3, SHAPE(7, 16));
    second->encoding = first->encoding;
    second->scale = first->scale;
    check_convert(source);
}

Test(dialects, sglang_rows_are_repacked_as_dynamic_w8a8)
{
    struct model *source = new_model("{'quant_method': 'w8a8_int8'}");
    struct tensor *weight = add_encoded(source, WEIGHT, ROW_INT8, SHAPE(8, 64));

    write_model(source, "src");
    expect_success(REQUANT(LIST("quantize", "src", "out")));
    struct model *output = read_output("out");
    cr_assert_arr_eq(get_tensor(output, WEIGHT)->data, weight->data, tensor_bytes(weight));
    cr_assert_str_eq(
        string_at(output->config,
                  "/quantization_config/config_groups/group_0/input_activations/strategy"),
        "token");
}

Test(dialects, u8_scales_are_exponents)
{
    struct model *source = new_model("{'quant_method': 'mxfp8'}");
    struct tensor *weight =
        add_encoded(source, WEIGHT, (struct encoding){ E4M3, U8, 1, 32, NULL }, SHAPE(4, 64));

    fill(weight, 3);
    fill(weight->scale, 120);
    cr_assert_eq(value_at(get_tensor(check_convert(source), WEIGHT), 255), 3.0 / 128);
}

Test(dialects, int8_zero_points)
{
    struct model *source =
        new_model(COMPRESSED("int-quantized", "'group_size': 32, 'symmetric': false"));
    struct tensor *weight = add_encoded(
        source, WEIGHT, (struct encoding){ I8, BF16, 1, 32, "weight_scale" }, SHAPE(9, 96));

    weight->zero_point = add_random(source, WEIGHT "_zero_point", I8, weight->scale->shape);
    weight->zero_point->is_part = true;
    check_both_commands(source);
}

Test(dialects, modelopt_blocks_described_beside_the_config)
{
    struct model *source = new_model(NULL);
    struct encoding encoding = { E4M3, F32, 128, 128, "weight_scale" };

    add_encoded(source, WEIGHT, encoding, SHAPE(256, 384))->scale->shape = SHAPE(2, 1, 3, 1);
    write_text("src/hf_quant_config.json",
               requoted("{'quantization': {'quant_algo': 'FP8_PB_WO'}}"));
    check_convert(source);
    cr_assert(!exists("out/hf_quant_config.json"));
}

Test(dialects, activation_scales_go_and_parameters_named_scale_stay)
{
    static const char *const dropped[] = { "q_proj.input_scale",
                                           "q_proj.activation_scale",
                                           "q_proj.input_scale_ub",
                                           "k_scale",
                                           "v_scale",
                                           "prob_output_scale" };
    struct model *source = LLAMA(.is_fp8 = true);

    EACH (name, dropped)
        add_random(source, text("model.layers.0.self_attn.%s", *name), F32, SCALAR)->is_part = true;
    add_random(source, "model.layers.0.hc_attn_scale", F32, SHAPE(3));
    add_random(source, "model.layers.0.layer.scale", BF16, SHAPE(64));
    check_both_commands(source);
}

Test(dialects, any_name_is_converted_and_no_tensor_lost)
{
    struct model *source = LLAMA(.is_fp8 = true);

    add_encoded(source, "model.layers.0.self_attn.indexer.wk.weight", BLOCK_FP8, SHAPE(8, 64));
    add_encoded(source, "model.layers.2.mlp.up_proj.weight", BLOCK_FP8, SHAPE(8, 64));
    add_encoded(source, "mtp.novel.weight", BLOCK_FP8, SHAPE(8, 64));
    add_random(source, "名字 \"quoted\" \\ /\t", BF16, SHAPE(2));
    check_both_commands(source);
}

Test(dialects, a_lone_file_has_blocks_of_128)
{
    struct model *source = new_model(NULL);

    add_encoded(source, WEIGHT, BLOCK_FP8, SHAPE(200, 300));
    write_model(source, "src");
    expect_success(REQUANT(LIST("convert", "src/model.safetensors", "out")));
    cr_assert_null(expect_converted(source, "out", BF16)->config);
}

/* Rows of 67 do not fill their last packed word. */
Test(dialects, our_own_outputs_convert_back)
{
    static const char *const schemes[] = { "w8a8", "w8a16", "fp8" };
    struct model *source = new_model(NULL);

    add_random(source, WEIGHT, BF16, SHAPE(5, 67));
    EACH (scheme, schemes) {
        start_case(*scheme);
        write_model(source, "src");
        expect_success(REQUANT(QUANTIZE("--scheme", *scheme)));
        expect_success(REQUANT(LIST("convert", "out", "back", "--dtype", "fp32")));
        struct model *rounded = read_output("out");
        struct tensor *back = get_tensor(read_output("back"), WEIGHT);
        struct tensor *packed = find_tensor(rounded, WEIGHT "_packed");
        cr_assert_eq(element_count(back->shape), 335);
        for (size_t i = 0; i < 335; i++) {
            size_t row = i / 67;
            double code = packed ? packed->data[row * 68 + i % 67] - 128
                                 : value_at(get_tensor(rounded, WEIGHT), i);
            cr_assert_eq(value_at(back, i),
                         code * value_at(get_tensor(rounded, WEIGHT "_scale"), row));
        }
    }
}
