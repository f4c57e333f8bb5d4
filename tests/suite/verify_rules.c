/* `verify` on folders without a manifest, each a good one with something broken. */
#include <math.h>

#include "tests/support/ascend.h"

SUITE(verify_rules);

static struct foreign make_good(const char *type)
{
    return make_foreign(as_qwen2(LLAMA(0)), type, type);
}

static const char *const *written(struct foreign folder, const char *engine)
{
    static const char *words[] = { "verify", "--json", "dir", NULL, NULL, NULL };

    write_foreign(folder, "dir");
    words[3] = engine ? "--engine" : NULL;
    words[4] = engine;
    return words;
}

Test(verify_rules, good_folders_of_another_tool_pass)
{
    static const char *const types[] = { "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16" };

    EACH (type, types) {
        EXPECT_SOUND(written(make_good(*type), "vllm-ascend"));
        EXPECT_SOUND(written(make_foreign(LLAMA(.dtype = F16), *type, *type), NULL));
    }
}

Test(verify_rules, a_split_group)
{
    struct foreign folder = make_good("W8A8_DYNAMIC");

    set_type(folder, K_PROJ ".weight", "W8A16");
    EXPECT_PROBLEM(written(folder, NULL), K_PROJ " is w8a16", "qkv_proj");
}

Test(verify_rules, a_group_with_two_input_grids)
{
    static const char *const leaves[] = { "input_scale", "input_offset" };

    EACH (leaf, leaves) {
        struct foreign folder = make_good("W8A8");
        fill(part_of(folder.model, K_PROJ, *leaf), 1);
        EXPECT_PROBLEM(written(folder, NULL), K_PROJ, "differ in input_scale or input_offset");
    }
}

Test(verify_rules, description_and_tensors_disagree_in_many_ways_at_once)
{
    struct foreign folder = make_good("W8A8_DYNAMIC");

    json_object_object_del(folder.description, DOWN_PROJ ".weight");
    json_object_object_del(folder.description, "lm_head.weight");
    set_type(folder, "model.layers.1.mlp.down_proj.weight", "FLOAT");
    set_type(folder, "model.embed_tokens.weight", "W8A8_DYNAMIC");
    set_type(folder, "model.layers.9.mlp.down_proj.weight", "W8A8_DYNAMIC");
    part_of(folder.model, Q_PROJ, "weight_scale")->shape.rank = 1;
    drop_tensor(folder.model, K_PROJ ".weight_offset");
    set_config(folder.model, "/quantization_config", "{'w_bit': 8}");
    EXPECT_PROBLEM(written(folder, NULL), "does not list " DOWN_PROJ ".weight",
                   "does not list lm_head.weight", "1.mlp.down_proj is stored as I8",
                   "embed_tokens is stored as BF16", "9.mlp.down_proj.weight, which no shard holds",
                   Q_PROJ ".weight_scale has shape [64]", K_PROJ ".weight_offset is missing",
                   "has a quantization_config");
}

Test(verify_rules, each_part_of_a_static_layer_is_needed)
{
    static const char *const leaves[] = { "input_scale", "input_offset", "deq_scale",
                                          "quant_bias" };

    EACH (leaf, leaves) {
        struct foreign folder = make_good("W8A8");
        struct tensor *part = part_of(folder.model, Q_PROJ, *leaf);
        part->shape = SHAPE(1, part->shape.dims[0]);
        EXPECT_PROBLEM(written(folder, NULL), text("%s has shape", part->name));
        drop_tensor(folder.model, part->name);
        EXPECT_PROBLEM(written(folder, NULL), text("%s is missing", part->name));
    }
}

Test(verify_rules, a_wrong_quant_bias)
{
    struct foreign folder = make_good("W8A8");
    struct tensor *codes = part_of(folder.model, Q_PROJ, "weight");

    fill(part_of(folder.model, DOWN_PROJ, "quant_bias"), 0);
    for (size_t row = 0; row < 64; row++) /* without the layer's own bias */
        set_value(part_of(folder.model, Q_PROJ, "quant_bias"), row,
                  -value_at(part_of(folder.model, Q_PROJ, "input_offset"), 0) *
                      row_sum(codes, row));
    EXPECT_PROBLEM(written(folder, NULL), DOWN_PROJ ".quant_bias is 0", Q_PROJ ".quant_bias is");
}

Test(verify_rules, a_deq_scale_for_the_other_dtype)
{
    struct foreign folder = make_good("W8A8");

    set_config(folder.model, "/torch_dtype", "'float16'");
    EXPECT_PROBLEM(written(folder, NULL), "deq_scale is F32", "needs I64");
    folder = make_foreign(LLAMA(.dtype = F16), "W8A8", "W8A8");
    set_config(folder.model, "/torch_dtype", "'bfloat16'");
    EXPECT_PROBLEM(written(folder, NULL), "deq_scale is I64", "needs F32");
}

Test(verify_rules, scales_must_be_finite_and_positive)
{
    static const double values[] = { NAN, INFINITY, 0, -0.5 };
    static const char *const parts[][2] = { { "W8A8_DYNAMIC", "weight_scale" },
                                            { "W8A8", "deq_scale" },
                                            { "W8A8", "input_scale" } };

    EACH (value, values)
        EACH (item, parts) {
            start_case(text("%s of %g", (*item)[1], *value));
            struct foreign folder = make_good((*item)[0]);
            struct tensor *scale = part_of(folder.model, DOWN_PROJ, (*item)[1]);
            ((float *)scale->data)[element_count(scale->shape) - 1] = (float)*value;
            EXPECT_PROBLEM(written(folder, NULL), DOWN_PROJ, "scale");
        }
}

Test(verify_rules, a_broken_layer_does_not_hide_bad_values_in_others)
{
    struct foreign folder = make_good("W8A8_DYNAMIC");

    drop_tensor(folder.model, Q_PROJ ".weight_scale");
    fill(part_of(folder.model, DOWN_PROJ, "weight_scale"), 0);
    EXPECT_PROBLEM(written(folder, NULL), Q_PROJ ".weight_scale is missing",
                   DOWN_PROJ ".weight_scale holds 0");
}

Test(verify_rules, a_quantized_kv_b_proj)
{
    struct model *model = LLAMA(0);

    set_config(model, "/model_type", "'deepseek_v3'");
    add_random(model, "model.layers.0.self_attn.kv_b_proj.weight", BF16, SHAPE(8, 8));
    struct foreign folder = make_foreign(model, "W8A8_DYNAMIC", "W8A8_DYNAMIC");
    EXPECT_PROBLEM(written(folder, NULL), "kv_b_proj");
    EXPECT_PROBLEM(written(folder, "vllm-ascend"), "kv_b_proj in float");
}

Test(verify_rules, config_and_tensors_disagree)
{
    struct foreign folder = make_good("W8A8_DYNAMIC");

    set_config(folder.model, "/num_hidden_layers", "3");
    EXPECT_PROBLEM(written(folder, NULL), "model.layers.2");
    set_config(folder.model, "/num_hidden_layers", "2");
    set_config(folder.model, "/intermediate_size", "128");
    EXPECT_PROBLEM(written(folder, NULL), "mlp.", "128");
}

Test(verify_rules, mindie_takes_schemes_from_the_config)
{
    struct foreign folder = make_good("W8A8_DYNAMIC");

    json_object_object_del(folder.model->config, "transformers_version");
    EXPECT_PROBLEM(written(folder, "mindie"), "transformers_version");
    set_config(folder.model, "/transformers_version", "'4.51.0'");
    EXPECT_DOUBT(written(folder, "mindie"), "no \"quantize\"");
    set_config(folder.model, "/quantize", "'w8a8'");
    EXPECT_PROBLEM(written(folder, "mindie"), "they are w8a8_dynamic");
    set_config(folder.model, "/quantize", "'w8a8_dynamic'");
    set_config(folder.model, "/model_type", "'qwen3_moe'");
    EXPECT_PROBLEM(written(folder, "mindie"), "attn_quantize");
    set_config(folder.model, "/model_type", "'deepseek_v3'");
    set_config(folder.model, "/num_hidden_layers", "1");
    EXPECT_PROBLEM(written(folder, "mindie"), "mtp_quantize");
    set_config(folder.model, "/mtp_quantize", "'w8a8_dynamic'");
    EXPECT_PROBLEM(written(folder, "mindie"), "no rope_scaling");
    set_config(folder.model, "/rope_scaling", "{'type': 'yarn'}");
    set_config(folder.model, "/topk_method", "'noaux_tc'");
    EXPECT_SOUND(written(folder, "mindie"));
}

static struct model *make_compressed(const char *scheme)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(SMOOTH("--layer", text("*_proj=%s", scheme))));
    return read_output("out");
}

static const char *const *rewritten(const struct model *model)
{
    static const char *const words[] = { "verify", "--json", "dir", NULL };

    write_model(model, "dir");
    return words;
}

Test(verify_rules, compressed_tensors_ignores_exactly_the_float_layers)
{
    struct model *model = make_compressed("w8a8");

    EXPECT_SOUND(rewritten(model));
    EXPECT_PROBLEM(VERIFY("dir", "--engine", "mindie"), "does not read compressed-tensors");
    set_config(model, "/quantization_config/ignore", "['" K_PROJ "']");
    EXPECT_PROBLEM(rewritten(model), "lm_head is stored as BF16", K_PROJ " is stored as I8",
                   "qkv_proj");
    set_config(model, "/quantization_config/ignore", "['lm_head', 're:.*gate_up']");
    EXPECT_PROBLEM(rewritten(model), "matches the fused");
    set_config(model, "/quantization_config/ignore", "[]");
    set_config(model, "/tie_word_embeddings", "true");
    drop_tensor(model, "lm_head.weight");
    EXPECT_PROBLEM(rewritten(model), "lm_head is tied");
}

Test(verify_rules, compressed_tensors_scales)
{
    struct model *model = make_compressed("w8a8-static");

    EXPECT_SOUND(rewritten(model));
    EXPECT_PROBLEM(VERIFY("dir", "--engine", "vllm-ascend"), "no static");
    part_of(model, Q_PROJ, "weight_scale")->shape.rank = 1;
    drop_tensor(model, K_PROJ ".input_scale");
    set_value(part_of(model, DOWN_PROJ, "weight_scale"), 7, -1);
    EXPECT_PROBLEM(rewritten(model), Q_PROJ ".weight_scale has shape",
                   K_PROJ ".input_scale is missing",
                   DOWN_PROJ ".weight_scale holds -1 at element 7");
}

Test(verify_rules, codes_that_nothing_describes)
{
    struct model *model = make_compressed("w8a8");

    json_object_object_del(model->config, "quantization_config");
    EXPECT_PROBLEM(rewritten(model), Q_PROJ);
    write_foreign(make_good("W8A8"), "dir");
    remove_tree("dir/" DESCRIPTION);
    EXPECT_PROBLEM(VERIFY("dir"), Q_PROJ);
    model = LLAMA(.is_fp8 = true);
    remove_tree("dir");
    EXPECT_SOUND(rewritten(model));
    json_object_object_del(model->config, "quantization_config");
    EXPECT_PROBLEM(rewritten(model), Q_PROJ, "requant convert");
}
