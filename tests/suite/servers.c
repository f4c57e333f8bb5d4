/* What single servers and devices demand of a folder, and the commands that start them. */
#include "tests/support/ascend.h"
#include "tests/support/mixture.h"

SUITE(servers);

#define Q_A_PROJ "model.layers.1.self_attn.q_a_proj"

static const char *type_of(const char *module)
{
    return string_at(read_json("out/" DESCRIPTION), text("/%s.weight", module));
}

static const char *serve_command(const char *const *words)
{
    return string_at(json_result(REQUANT(words)), "/serve_command");
}

/* One huge channel in one token, which ruins a static grid for all the others. */
static struct model *ruin_static_inputs(struct model *model)
{
    struct tensor *embedding = weight_of(model, "embed_tokens");

    for (size_t layer = 0; layer < 2; layer++) {
        struct tensor *norm = weight_of(model, text("layers.%zu.input_layernorm", layer));
        set_value(norm, 0, 2000);
    }
    for (size_t token = 0; token < 50; token++)
        set_value(embedding, token * 64, token == 7 ? 1000 : 0);
    return model;
}

Test(servers, mindie_gets_the_latent_projections_as_int8_in_every_layer)
{
    write_inputs(ruin_static_inputs(MIXTURE(0)));
    write_ids(8, 60);
    const char *first = "model.layers.0.self_attn.q_a_proj";

    expect_success(
        REQUANT(SMOOTH("--scheme", "w8a8-static", "--method", "rtn", "--engine", "vllm-ascend")));
    cr_assert_str_eq(type_of(first), "W8A8_DYNAMIC");
    EXPECT_REMARK(REQUANT(SMOOTH("--scheme", "w8a8-static", "--method", "rtn", "--engine", "mindie",
                                 "--force")),
                  "large error", first);
    cr_assert_str_eq(type_of(first), "W8A8");

    remove_tree("out");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--device", "910B", "--skip", Q_A_PROJ), "MindIE crashes");
    expect_success(REQUANT(QUANTIZE("--engine", "vllm-ascend", "--skip", Q_A_PROJ)));
    EXPECT_PROBLEM(VERIFY("out", "--engine", "mindie"), "MindIE crashes");
}

Test(servers, families_that_a_server_cannot_run_are_refused)
{
    write_inputs(MIXTURE(0));
    EXPECT_EARLY_REFUSAL(QUANTIZE("--engine", "mindie", "--scheme", "w8a16"), "no W8A16");
    EXPECT_EARLY_REFUSAL(CONVERT("--device", "310P"), "unsupported on the 310P");
    EXPECT_EARLY_REFUSAL(CONVERT("--device", "310P", "--engine", "vllm-ascend"), "MLA");
    EXPECT_EARLY_REFUSAL(SMOOTH("--device", "910A"), "routed experts", "`requant convert`");

    struct model *gemma = LLAMA(0);
    set_config(gemma, "/model_type", "'gemma3'");
    write_model(gemma, "src");
    EXPECT_EARLY_REFUSAL(CONVERT("--device", "V100"), "refuses FP16", "--dtype fp32");
    EXPECT_EARLY_REFUSAL(CONVERT("--engine", "mindie"), "no model for model_type gemma3");
    expect_no_text(EXPECT_REMARK(REQUANT(CONVERT("--dtype", "fp16")), "refuses FP16")->out,
                   "serve");
    expect_text(serve_command(QUANTIZE("--device", "910B", "--json", "--force")), "vllm serve");
}

Test(servers, mindie_gets_the_keys_and_experts_that_it_reads)
{
    struct model *source = LLAMA(0);
    struct tensor *down =
        add_random(source, "model.layers.0.mlp.experts.down_proj", BF16, SHAPE(2, 64, 8));

    add_random(source, "model.layers.0.mlp.experts.gate_up_proj", BF16, SHAPE(2, 16, 64));
    set_config(source, "/model_type", "'qwen3_moe'");
    set_config(source, "/num_local_experts", "2");
    write_model(source, "src");
    EXPECT_PROBLEM(VERIFY("src", "--engine", "mindie"), "a tensor for each expert", "num_experts");

    expect_success(REQUANT(CONVERT("--engine", "mindie")));
    struct model *output = read_output("out");
    struct tensor *second = weight_of(output, "layers.0.mlp.experts.1.down_proj");
    cr_assert_arr_eq(second->data, down->data + tensor_bytes(second), tensor_bytes(second));
    cr_assert_eq(count_at(output->config, "/num_experts"), 2);

    set_config(source, "/model_type", "'glm4_moe'");
    write_model(source, "src");
    expect_success(REQUANT(CONVERT("--engine", "mindie", "--force")));
    expect_text(read_file("out/config.json").data, "\"rope_scaling\": null");
}

Test(servers, mindie_would_drop_the_biases_of_a_llama)
{
    struct model *source = as_qwen2(LLAMA(0));

    set_config(source, "/model_type", "'llama'");
    write_inputs(source);
    EXPECT_EARLY_REFUSAL(CONVERT("--device", "910B"), "no bias", Q_PROJ ".bias",
                         "`requant quantize --scheme w8a8-static --layer");
    expect_success(REQUANT(SMOOTH("--device", "910B", "--layer", "*.[qkv]_proj=w8a8-static",
                                  "--scheme", "w8a8-static")));
}

Test(servers, mindie_gets_the_shared_expert_of_qwen2_moe_in_float)
{
    struct model *source = LLAMA(.experts = 2);
    const char *shared = "model.layers.0.mlp.shared_expert.down_proj";

    add_random(source, text("%s.weight", shared), BF16, SHAPE(64, 32));
    set_config(source, "/model_type", "'qwen2_moe'");
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--device", "910B", "--layer", "*.shared_expert.*=w8a8"),
                         "no scales", shared);
    EXPECT_REMARK(REQUANT(QUANTIZE("--device", "910B")), "stay float", shared);
    cr_assert_str_eq(type_of(shared), "FLOAT");

    expect_success(REQUANT(QUANTIZE("--engine", "vllm-ascend", "--force")));
    cr_assert_str_eq(type_of(shared), "W8A8_DYNAMIC");
    EXPECT_PROBLEM(VERIFY("out", "--engine", "mindie"), "no scales", shared);
}

Test(servers, mindie_gets_a_quantized_mixtral_in_fp16_and_never_static)
{
    struct model *source = write_inputs(LLAMA(0));

    expect_success(REQUANT(SMOOTH("--scheme", "w8a8-static", "--device", "910B")));
    json_object *config = read_json("out/config.json");
    json_object_object_add(config, "model_type", json_object_new_string("mixtral"));
    write_text("out/config.json", json_object_to_json_string(config));
    EXPECT_PROBLEM(VERIFY("out", "--device", "910B"), "the scheme of its experts");

    set_config(source, "/model_type", "'mixtral'");
    EACH_TENSOR (tensor, source)
        if (matches("*.mlp.*", tensor->name))
            drop_tensor(source, tensor->name);
    write_model(source, "src");
    expect_text(serve_command(QUANTIZE("--device", "910B", "--json", "--force")), "at float16");
    expect_text(serve_command(CONVERT("--device", "910B", "--json", "--force")), "at bfloat16");
}

Test(servers, a_model_that_mindie_cannot_load_goes_to_vllm_ascend)
{
    static const char *const cases[][3] = {
        { "'llama'", "score.weight", "a classifier" },
        { "'qwen3'", "embed_tokens.weight", "an embedding model" },
        { "'phi3'", "model.extra.weight", "su or yarn" },
        { "'bloom'", "transformer.word_embeddings.weight", "BLOOM" },
    };

    EACH (item, cases) {
        start_case((*item)[0]);
        struct model *source = new_model(NULL);
        set_config(source, "/model_type", (*item)[0]);
        add_random(source, (*item)[1], BF16, SHAPE(2, 64));
        write_model(source, "src");
        EXPECT_EARLY_REFUSAL(CONVERT("--engine", "mindie"), (*item)[2]);
        expect_no_text(
            EXPECT_REMARK(REQUANT(CONVERT("--device", "910A", "--dry-run")), (*item)[2])->out,
            "modelWeightPath");
        expect_text(EXPECT_REMARK(REQUANT(CONVERT("--device", "910B")), (*item)[2])->out,
                    "vllm serve");
        EXPECT_DOUBT(VERIFY("out", "--device", "910B"), (*item)[2]);
        EXPECT_PROBLEM(VERIFY("out", "--engine", "mindie"), (*item)[2]);
    }
}

Test(servers, mindies_dtypes_do_not_bind_a_family_that_it_lacks)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT("--device", "910B", "--dtype", "fp32"), "only BF16 and FP16");
    set_config(source, "/model_type", "'gemma2'");
    write_model(source, "src");
    expect_text(serve_command(CONVERT("--device", "910B", "--dtype", "fp32", "--json")),
                "vllm serve out --dtype float32");
    set_config(source, "/model_type", "'qwen3_next'");
    write_model(source, "src");
    EXPECT_REMARK(REQUANT(CONVERT("--device", "910B", "--dtype", "fp32", "--force")),
                  "refuses F32");
}

Test(servers, the_legacy_layout_renames_deepseek_and_is_read_back)
{
    write_inputs(MIXTURE(0));
    expect_success(REQUANT(QUANTIZE("--format", "ascend-legacy")));
    cr_assert_str_eq(string_at(read_json("out/config.json"), "/model_type"), "deepseekv2");
    cr_assert_lt(number_at(json_result(REQUANT(EVAL("out", "--json"))), "/models/1/kl"), 1.5e-3);
    expect_success(REQUANT(LIST("convert", "out", "back")));
    cr_assert_str_eq(string_at(read_json("back/config.json"), "/model_type"), "deepseek_v3");
}

Test(servers, the_default_scheme_is_what_the_device_runs)
{
    static const char *const cases[][3] = {
        { "910A", "mindie", "w8a8-static" },
        { "310P", "mindie", "w8a8-static" },
        { "310P", "vllm-ascend", "w8a8-static" },
        { "910B", "mindie", "w8a8" },
        { "B200", "vllm", "fp8" },
        { "MI300X", "sglang", "fp8" },
    };

    write_inputs(as_qwen2(LLAMA(0)));
    EACH (item, cases) {
        json_object *layers = json_at(json_result(REQUANT(SMOOTH("--device", (*item)[0], "--engine",
                                                                 (*item)[1], "--json", "--force"))),
                                      "/layers");
        cr_assert_geq(count_at(layers, text("/%s", (*item)[2])), 12, "%s", (*item)[0]);
        cr_assert_eq(json_object_object_length(layers), 2, "%s: only that and float", (*item)[0]);
    }
    remove_tree("out");
    EXPECT_REMARK(REQUANT(SMOOTH("--device", "910A", "--dry-run")), "Qwen2", "FP16");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--device", "310P", "--scheme", "w8a8"), "no float bias",
                         "that can be calibrated");
    expect_success(REQUANT(QUANTIZE("--device", "310P", "--scheme", "w8a8", "--skip", "*.q_proj")));
}

Test(servers, an_ambiguous_name_says_which_chip_is_taken)
{
    write_model(LLAMA(0), "src");
    EXPECT_REMARK(REQUANT(CONVERT("--device", "Ascend910", "--dry-run")), "910A", "--device 910C");
    EXPECT_REMARK(REQUANT(LIST("fit", "src", "--device", "910B")), "A2", "--device 910A");
    expect_no_text(expect_success(REQUANT(CONVERT("--device", "910B3")))->err, "is taken for");
}

Test(servers, hygon_gets_symmetric_static_scales)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(SMOOTH("--scheme", "w8a8-static")));
    EXPECT_PROBLEM(VERIFY("out", "--device", "K100_AI"), "input_zero_point");
    expect_success(REQUANT(LIST("quantize", "out", "repacked", "--device", "K100_AI")));
    expect_success(REQUANT(SMOOTH("--scheme", "w8a8-static", "--device", "K100_AI", "--force")));

    for (const char *const *folder = LIST("out", "repacked"); *folder; folder++) {
        struct model *output = read_output(*folder);
        cr_assert(part_of(output, Q_PROJ, "input_scale"));
        cr_assert(!find_tensor(output, Q_PROJ ".input_zero_point"));
        expect_no_text(json_object_to_json_string(output->config), "\"symmetric\": false");
        cr_assert_lt(number_at(json_result(REQUANT(EVAL(*folder, "--json"))), "/models/1/kl"),
                     1.5e-3);
    }
}

Test(servers, weight_only_fp8_needs_a_device_with_fp8)
{
    write_model(LLAMA(0), "src");
    expect_success(REQUANT(QUANTIZE("--scheme", "fp8")));
    struct model *output = read_output("out");
    json_object_object_del(json_at(output->config, "/quantization_config/config_groups/group_0"),
                           "input_activations");
    write_model(output, "weights");
    EXPECT_PROBLEM(VERIFY("weights", "--device", "K100_AI"), "no FP8");
}

Test(servers, vllms_command_has_what_it_needs_to_start)
{
    struct model *source = LLAMA(0);

    set_config(source, "/max_position_embeddings", "131072");
    set_config(source, "/auto_map", "{'AutoConfig': 'own.Config'}");
    write_model(source, "src");
    cr_assert_str_eq(serve_command(QUANTIZE("--device", "BW1000", "--json", "--dry-run")),
                     "vllm serve out --dtype bfloat16 -q slimquant_marlin --max-model-len 4096 "
                     "--trust-remote-code");

    /* 14 GB of embedding alone is more than a T4 has beside the allowance. */
    add_hole(source, "model.extra.embed_tokens.weight", F16, SHAPE(7 << 20, 1024));
    write_model(source, "src");
    expect_text(serve_command(CONVERT("--device", "T4", "--json", "--dry-run")),
                "--tensor-parallel-size 2");
}

Test(servers, sglang_gets_the_flags_that_its_loaders_need)
{
    write_inputs(MIXTURE(0));
    expect_text(serve_command(QUANTIZE("--engine", "sglang", "--skip", "*.shared_experts.*",
                                       "--json", "--dry-run")),
                "--quantization w8a8_int8 --disable-shared-experts-fusion");
    expect_no_text(serve_command(QUANTIZE("--engine", "sglang", "--device", "910B", "--format",
                                          "compressed-tensors", "--json", "--dry-run")),
                   "w8a8_int8");
    EXPECT_EARLY_REFUSAL(SMOOTH("--engine", "sglang", "--scheme", "w8a8-static"), "INT8 experts");
}
