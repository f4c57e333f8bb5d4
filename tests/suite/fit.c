/* `fit`. The configs have the sizes of the released models. */
#include <math.h>
#include <string.h>

#include "tests/support/expect.h"

#define FIT(...) ((const char *const[16]){ "fit", "src", __VA_ARGS__ })

/* QwQ-32B, Qwen2.5-32B and R1-Distill-Qwen-32B. */
#define QWEN_32B                                                                          \
    "{'model_type': 'qwen2', 'torch_dtype': 'bfloat16', 'num_hidden_layers': 64, "        \
    "'hidden_size': 5120, 'intermediate_size': 27648, 'num_attention_heads': 40, "        \
    "'num_key_value_heads': 8, 'vocab_size': 152064, 'max_position_embeddings': 131072, " \
    "'tie_word_embeddings': false}"
#define ERNIE_21B                                                                              \
    "{'model_type': 'ernie4_5_moe', 'torch_dtype': 'bfloat16', 'num_hidden_layers': 28, "      \
    "'hidden_size': 2560, 'intermediate_size': 12288, 'num_attention_heads': 20, "             \
    "'num_key_value_heads': 4, 'vocab_size': 103424, 'moe_num_experts': 64, 'moe_k': 6, "      \
    "'moe_intermediate_size': 1536, 'moe_num_shared_experts': 2, 'moe_layer_start_index': 1, " \
    "'num_nextn_predict_layers': 1, 'tie_word_embeddings': true}"
#define DEEPSEEK_R1(depth)                                                                        \
    "{'model_type': 'deepseek_v3', 'torch_dtype': 'bfloat16', 'num_hidden_layers': " depth ", "   \
    "'hidden_size': 7168, 'intermediate_size': 18432, 'num_attention_heads': 128, "               \
    "'q_lora_rank': 1536, 'kv_lora_rank': 512, 'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64, " \
    "'v_head_dim': 128, 'vocab_size': 129280, 'n_routed_experts': 256, 'n_shared_experts': 1, "   \
    "'num_experts_per_tok': 8, 'moe_intermediate_size': 2048, 'first_k_dense_replace': 3, "       \
    "'num_nextn_predict_layers': 1, 'tie_word_embeddings': false, "                               \
    "'quantization_config': " BLOCK_FP8_RULES "}"

enum option { FP32_OPTION, BF16_OPTION, FP16_OPTION, W8A8_OPTION };

SUITE(fit);

static void write_config(const char *config)
{
    write_text("src/config.json", requoted(config));
}

static size_t figure(json_object *result, enum option option, const char *key)
{
    json_object *value = json_at(result, text("/options/%d/%s", option, key));

    cr_assert(value, "no %s in %s", key, json_object_to_json_string(result));
    return json_object_get_uint64(value);
}

static void expect_gib(size_t bytes, double gib, double tolerance)
{
    cr_assert_leq(fabs((double)bytes / GIB - gib), tolerance, "%zu bytes, not %g GiB", bytes, gib);
}

Test(fit, qwq_fits_four_910a_so_others_hold_the_cards)
{
    write_config(QWEN_32B);
    const char *out = expect_success(REQUANT(FIT("--device", "910A", "--count", "4")))->out;

    expect_text(out, "Best: fp16\n  requant convert src src-fp16 --dtype fp16 --device 910A\n");
    expect_text(out, "the device has no BF16.\n");
    expect_text(out, "well under 15.3 GiB of its own allocated, other processes");
    expect_text(out, "npu-smi");
}

Test(fit, ernie_logged_nearly_its_unsplit_size)
{
    write_config(ERNIE_21B);
    json_object *two = json_result(REQUANT(FIT("--device", "K100_AI", "--count", "2", "--json")));
    json_object *four = json_result(REQUANT(FIT("--device", "K100_AI", "--count", "4", "--json")));

    cr_assert_eq(figure(two, BF16_OPTION, "weight_bytes"), 43906162432); /* the release's */
    expect_gib(figure(two, FP16_OPTION, "weight_bytes"), 40.3, 1);       /* the log's */
    expect_gib(figure(two, FP16_OPTION, "weight_bytes_per_device"), 20.5, 0.1);
    expect_text(string_at(two, "/hints/1"), "unsplit 40.9 GiB");
    expect_text(string_at(two, "/hints/1"), "has not split the experts");
    cr_assert(figure(four, FP32_OPTION, "fits"));
    cr_assert_gt(figure(four, FP32_OPTION, "weight_bytes"), 64 * GIB);
}

Test(fit, qwen_32b_fits_four_300i_pro_in_plain_fp16)
{
    write_config(QWEN_32B);
    json_object *result =
        json_result(REQUANT(FIT("--device", "Atlas 300I Pro", "--count", "4", "--json")));

    cr_assert_eq(count_at(result, "/parameters"), 32763876352);
    cr_assert_str_eq(string_at(result, "/best"), "fp16");
    cr_assert_not(figure(result, BF16_OPTION, "supported"));
    cr_assert_eq(figure(result, FP16_OPTION, "least_devices"), 4);
    /* MindIE: (21.02 * 0.8 - 1 - 15.26) GiB over 64 KiB a token. */
    cr_assert_eq(figure(result, FP16_OPTION, "max_context") / 1000, 9);
    expect_text(string_at(result, "/options/3/command"), "--scheme w8a8-static");

    /* vllm-ascend: half of (21.02 * 0.92 - 1 - 15.26) GiB. */
    result = json_result(
        REQUANT(FIT("--device", "300I-Pro", "--engine", "vllm-ascend", "--count", "4", "--json")));
    cr_assert_eq(figure(result, FP16_OPTION, "max_context") / 1000, 25);
    cr_assert_str_eq(string_at(result, "/options/2/serve_command"),
                     "vllm serve src-fp16 --dtype float16 --tensor-parallel-size 4 "
                     "--max-model-len 4096");
}

Test(fit, r1_needs_four_servers_in_bf16_and_two_in_w8a8)
{
    write_config(DEEPSEEK_R1("61"));
    json_object *result = json_result(REQUANT(FIT("--device", "910B", "--count", "16", "--json")));

    cr_assert_eq(count_at(result, "/tensors"), 91991); /* the release's */
    cr_assert_eq(count_at(result, "/bytes"), 688574839360);
    cr_assert_eq(figure(result, BF16_OPTION, "least_devices"), 32);
    cr_assert_eq(figure(result, W8A8_OPTION, "least_devices"), 16);
    cr_assert_not(figure(result, BF16_OPTION, "fits"));
    cr_assert_str_eq(string_at(result, "/best"), "w8a8");
    /* Every device holds the whole latent. */
    cr_assert_eq(figure(result, W8A8_OPTION, "kv_bytes_per_token"), 61UL * (512 + 64) * 2);
}

Test(fit, explains_rows_that_differ_from_the_rest)
{
    write_config(DEEPSEEK_R1("4"));
    const char *out = expect_success(REQUANT(FIT("--device", "910B", "--count", "32")))->out;

    expect_text(out, "w4a16 is counted for vllm-ascend, which leaves 8% unused.\n");
    expect_no_text(out, "w8a8 is counted for");
    expect_text(out, "  cannot be split\n");
}

Test(fit, data_parallel_ranks_copy_all_but_the_routed_experts)
{
    const size_t expert = 3UL * 2048 * 7168 * 2; /* only the MTP layer is left a mixture */

    write_config(DEEPSEEK_R1("3"));
    json_object *four =
        json_result(REQUANT(FIT("--device-memory", "64G", "--count", "4", "--json")));
    size_t rest = figure(four, BF16_OPTION, "weight_bytes_per_device") - 64 * expert;

    json_object *cut = json_result(REQUANT(
        FIT("--device-memory", "64G", "--count", "32", "--data-parallel-size", "8", "--json")));
    cr_assert_eq(count_at(cut, "/tensor_parallel_size"), 4);
    cr_assert_eq(figure(cut, BF16_OPTION, "weight_bytes_per_device"), rest + 8 * expert);
    cr_assert_eq(figure(cut, BF16_OPTION, "kv_tokens_in_all"),
                 8 * figure(cut, BF16_OPTION, "kv_tokens"));

    /* vLLM then has the shared expert whole on each device. 24 devices get 10 or 11 experts. */
    json_object *dealt = json_result(
        REQUANT(FIT("--device-memory", "64G", "--tensor-parallel-size", "4", "--data-parallel-size",
                    "6", "--enable-expert-parallel", "--json")));
    cr_assert_eq(count_at(dealt, "/count"), 24);
    cr_assert_eq(figure(dealt, BF16_OPTION, "weight_bytes_per_device"),
                 rest + 11 * expert + expert * 3 / 4);
}

#define SMALL_MIXTURE(heads)                                                                     \
    "{'model_type': 'qwen3_moe', 'num_hidden_layers': 8, 'hidden_size': 4096, 'head_dim': 128, " \
    "'intermediate_size': 4096, 'num_attention_heads': " heads ", 'num_key_value_heads': 2, "    \
    "'vocab_size': 1024, 'num_experts': 32, 'num_experts_per_tok': 2, "                          \
    "'moe_intermediate_size': 4096}"

Test(fit, each_server_gets_the_split_in_its_own_words)
{
    static const char *const cases[][2] = {
        { "vllm-ascend",
          "--tensor-parallel-size 2 --data-parallel-size 4 --enable-expert-parallel" },
        { "sglang", "--tp-size 8 --dp-size 4 --enable-dp-attention --ep-size 8" },
        { "mindie", "worldSize to 8, dp to 4, tp to 2, moe_ep to 8, moe_tp to 1" },
    };

    write_config(SMALL_MIXTURE("32"));
    EACH (item, cases)
        expect_text(string_at(json_result(REQUANT(FIT("--device", "910B", "--engine", (*item)[0],
                                                      "--count", "8", "--data-parallel-size", "4",
                                                      "--enable-expert-parallel", "--json"))),
                              "/options/1/serve_command"),
                    (*item)[1]);
}

/* Its experts take 24 GiB in 16 bits, and its 6 heads and 2 key heads allow only 2 devices. */
Test(fit, names_a_split_that_fits_where_tensor_parallelism_does_not)
{
    write_config(SMALL_MIXTURE("6"));
    const char *out =
        EXPECT_REMARK(REQUANT(FIT("--device-memory", "6G", "--count", "8")), "6 heads", "are for 2")
            ->out;
    expect_text(out, "Best: w4a16");
    expect_text(out, "on 8 devices, bf16 fits");
    expect_text(out, "--tensor-parallel-size 2 --data-parallel-size 4 --enable-expert-parallel");

    expect_text(expect_success(REQUANT(FIT("--device-memory", "4G", "--count", "8")))->out,
                "Nothing fits by tensor parallelism alone");

    json_object *result = json_result(REQUANT(FIT("--device-memory", "6G", "--json")));
    cr_assert_eq(figure(result, BF16_OPTION, "other_split/count"), 8);
    cr_assert_eq(figure(result, W8A8_OPTION, "other_split/count"), 4);
}

/* Beyond 2 devices, tensor parallelism only copies the cache. */
Test(fit, names_a_split_with_more_cache)
{
    write_config(SMALL_MIXTURE("32"));
    json_object *result = json_result(REQUANT(FIT("--device", "A100", "--count", "8", "--json")));
    cr_assert_gt(figure(result, BF16_OPTION, "other_split/kv_tokens_in_all"),
                 3 * figure(result, BF16_OPTION, "kv_tokens_in_all"));
    expect_text(expect_success(REQUANT(FIT("--device", "A100", "--count", "8")))->out,
                "tokens:\n  vllm serve src --dtype bfloat16 --tensor-parallel-size 2 ");
    expect_no_text(expect_success(REQUANT(FIT("--device", "A100", "--count", "2")))->out,
                   "data and");
    expect_no_text(expect_success(REQUANT(FIT("--device", "310P", "--count", "8")))->out,
                   "data and");
}

Test(fit, refuses_a_split_that_the_server_would)
{
    write_config(SMALL_MIXTURE("32"));
    EXPECT_REFUSAL(REQUANT(FIT("--device", "A100", "--count", "8", "--data-parallel-size", "3")),
                   "--count 8");
    EXPECT_REFUSAL(REQUANT(FIT("--device", "A100", "--tensor-parallel-size", "3")), "32 heads",
                   "3 devices");
    EXPECT_REFUSAL(REQUANT(FIT("--device", "A100", "--data-parallel-size", "3")),
                   "4096 channels of an expert");
    EXPECT_REFUSAL(
        REQUANT(FIT("--device", "910B", "--data-parallel-size", "3", "--enable-expert-parallel")),
        "32 experts");
    EXPECT_REMARK(REQUANT(FIT("--device", "310P", "--data-parallel-size", "2")),
                  "not known to have");
    write_config(QWEN_32B);
    EXPECT_REFUSAL(REQUANT(FIT("--device", "A100", "--enable-expert-parallel")),
                   "no routed experts");
}

/* A LLAMA() has 2 layers, a width of 64, an MLP of 96, 4 heads, 2 key heads and 50 tokens. */
Test(fit, split_matches_a_hand_calculation)
{
    enum {
        TABLES = 2 * 50 * 64,
        NORMS = 5 * 64,
        SPLIT = 2 * (2 * 64 * 64 + 3 * 96 * 64), /* q, o, gate, up and down */
        KEYED = 2 * 2 * 32 * 64,                 /* k and v */
        SPLIT_SCALES = 2 * (64 + 2 * 96),
        KEYED_SCALES = 2 * 2 * 32,
        WHOLE_SCALES = 2 * 2 * 64, /* of o and down */
    };

    write_model(LLAMA(0), "src");
    for (size_t count = 1; count <= 4; count *= 2) {
        size_t keyed = count > 2 ? 2 : count;
        json_object *result = json_result(
            REQUANT(FIT("--device-memory", "8G", "--count", text("%zu", count), "--json")));

        cr_assert_eq(figure(result, BF16_OPTION, "weight_bytes_per_device"),
                     2 * ((TABLES + SPLIT) / count + KEYED / keyed + NORMS));
        cr_assert_eq(figure(result, W8A8_OPTION, "weight_bytes_per_device"),
                     SPLIT / count + KEYED / keyed +
                         2 * ((TABLES + SPLIT_SCALES) / count + KEYED_SCALES / keyed +
                              WHOLE_SCALES + NORMS));
        cr_assert_eq(figure(result, FP32_OPTION, "kv_bytes_per_token"),
                     2 * (2 / keyed) * 16 * 2 * 4);
    }
}

Test(fit, the_context_decides_what_fits)
{
    write_config(QWEN_32B);
    const char *longest =
        string_at(json_result(REQUANT(FIT("--device-memory", "24G", "--count", "4", "--json"))),
                  "/options/1/max_context");
    const char *out =
        expect_success(REQUANT(FIT("--device-memory", "24G", "--count", "4", "--context", longest)))
            ->out;

    expect_text(out, "Best: bf16, which the model is already");
    out = expect_success(
              REQUANT(FIT("--device-memory", "24G", "--count", "4", "--context", "100000")))
              ->out;
    expect_text(out, "Best: w8a8\n  requant quantize src src-w8a8\n");
    EXPECT_REMARK(REQUANT(FIT("--device", "910B", "--context", "200000")), "limit of 131072");
}

Test(fit, says_how_many_devices_would_do)
{
    write_config(QWEN_32B);
    expect_text(expect_success(REQUANT(FIT("--device", "T4")))->out,
                "Nothing fits. With 4 devices, w8a8 would:\n  requant quantize");
    expect_text(expect_success(REQUANT(FIT("--device-memory", "1G")))->out, "however it is split");
    EXPECT_REMARK(REQUANT(FIT("--device", "910B", "--count", "6")), "6 devices", "are for 4");
}

Test(fit, advises_convert_where_the_server_needs_other_keys)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    expect_text(expect_success(REQUANT(FIT("--device", "910B")))->out, "serve it as it is");
    set_config(source, "/rope_parameters", "{'rope_type': 'default', 'rope_theta': 500000}");
    json_object_object_del(source->config, "rope_theta");
    write_model(source, "src");
    expect_text(expect_success(REQUANT(FIT("--device", "910B")))->out,
                "requant convert src src-bf16 --dtype bf16 --device 910B");
    expect_text(expect_success(REQUANT(FIT("--device", "A100")))->out, "serve it as it is");
}

Test(fit, reads_the_keys_of_gpt2_and_mpt)
{
    static const char *const configs[] = {
        "{'model_type': 'gpt2', 'n_embd': 64, 'n_head': 4, 'n_layer': 2, 'n_positions': 1024}",
        "{'model_type': 'mpt', 'd_model': 64, 'n_heads': 4, 'n_layers': 2, 'max_seq_len': 1024}",
    };

    write_model(LLAMA(0), "src");
    EACH (config, configs) {
        write_config(*config);
        json_object *result = json_result(REQUANT(FIT("--device", "T4", "--json")));
        cr_assert_eq(figure(result, FP16_OPTION, "max_context"), 1024);
        /* A key and a value of 64 halves in each of two layers. */
        cr_assert_eq(figure(result, FP16_OPTION, "kv_bytes_per_token"), 512);
        expect_text(string_at(result, "/options/2/serve_command"), "--max-model-len 1024");
    }
}

Test(fit, mentions_fp8_where_the_device_has_it)
{
    write_model(LLAMA(.is_fp8 = true), "src");
    expect_text(expect_success(REQUANT(FIT("--device", "H100")))->out, "served as it is");
    expect_no_text(expect_success(REQUANT(FIT("--device", "910B")))->out, "as it is");
    write_model(LLAMA(0), "src");
    expect_text(expect_success(REQUANT(FIT("--device", "B200")))->out, "--scheme fp8");
}

Test(fit, goes_by_the_config_during_a_download)
{
    struct model *source = LLAMA(.is_sharded = true);

    write_model(source, "src");
    json_object *whole = json_result(REQUANT(FIT("--device", "910B", "--json")));
    resize_file(text("src/%s", shard_name(source, 1)), 100);
    json_object *partial =
        json_result(EXPECT_REMARK(REQUANT(FIT("--device", "910B", "--json")), "config.json alone"));

    cr_assert(count_at(whole, "/from_weights") && !count_at(partial, "/from_weights"));
    cr_assert(json_object_equal(json_at(whole, "/options"), json_at(partial, "/options")));
}

Test(fit, an_unknown_family_needs_its_weights)
{
    struct model *source = LLAMA(0);

    set_config(source, "/model_type", "'novel'");
    write_model(source, "src");
    expect_text(expect_success(REQUANT(FIT("--device", "910B")))->out, "by its tensors");
    EXPECT_REFUSAL(REQUANT(LIST("fit", "src/config.json", "--device", "910B")), "novel",
                   "download it first");
}

Test(fit, refusals)
{
    struct model *source = LLAMA(0);

    EXPECT_REFUSAL(REQUANT(FIT("--device", "910B")), "no such folder");
    set_config(source, "/quantization_config", "{'quant_method': 'hqq', 'bits': 4}");
    write_model(source, "src");
    EXPECT_REFUSAL(REQUANT(FIT("--count", "2")), "--device NAME", "--device-memory SIZE");
    EXPECT_REFUSAL(REQUANT(FIT("--device", "910B")), "hqq quantization is not supported");
    write_config("{'model_type': 'llama'}");
    EXPECT_REFUSAL(REQUANT(FIT("--device", "910B")), "num_hidden_layers");
}

Test(fit, advises_nothing_that_would_not_load)
{
    struct model *source = LLAMA(.is_fp8 = true);

    json_object_object_del(source->config, "quantization_config");
    write_model(source, "src");
    expect_text(expect_success(REQUANT(FIT("--device", "910B")))->out, "requant convert src");
    expect_no_text(expect_success(REQUANT(FIT("--device", "A100", "--engine", "mindie")))->out,
                   "requant ");
    EXPECT_REMARK(REQUANT(FIT("--device-memory", "24")), "only 24 B", "24G");
}

/* The K100's BF16 is unconfirmed, and vLLM has no FP16 for Gemma 3. */
Test(fit, a_doubtful_16_bit_option_beats_quantizing)
{
    write_config("{'model_type': 'gemma3_text', 'torch_dtype': 'bfloat16', 'hidden_size': 1152, "
                 "'intermediate_size': 6912, 'num_hidden_layers': 26, 'num_attention_heads': 4, "
                 "'num_key_value_heads': 1, 'head_dim': 256, 'vocab_size': 262144}");
    expect_text(expect_success(REQUANT(FIT("--device", "K100")))->out, "Best: bf16");
}

/* Without a device, W4A8 would load only on Hygon's servers. */
Test(fit, a_confirmed_4_bit_option_beats_a_doubtful_one)
{
    write_config(DEEPSEEK_R1("4"));
    expect_text(expect_success(REQUANT(FIT("--device-memory", "30G")))->out, "Best: w4a16");
}

Test(fit, yarn_lengthens_the_context)
{
    struct model *source = LLAMA(0);

    set_config(source, "/max_position_embeddings", "2048");
    set_config(source, "/rope_parameters",
               "{'rope_type': 'yarn', 'factor': 4.0, 'original_max_position_embeddings': 2048}");
    write_model(source, "src");
    json_object *result = json_result(REQUANT(FIT("--device", "910B", "--json")));
    cr_assert_eq(figure(result, BF16_OPTION, "max_context"), 8192);
}

/* The sizes of the releases, over a stand-in for their tensors. */
Test(fit, layers_with_a_window_or_a_state_add_nothing_for_a_token)
{
    static const struct {
        const char *config, *count;
        size_t bytes;
    } cases[] = {
        { "{'model_type': 'qwen3_5', 'text_config': {'hidden_size': 5120, 'num_hidden_layers': 64, "
          "'num_attention_heads': 24, 'num_key_value_heads': 4, 'head_dim': 256, "
          "'full_attention_interval': 4}}",
          "2", 32 * KIB },
        { "{'model_type': 'gemma4', 'hidden_size': 2816, 'num_hidden_layers': 3, 'head_dim': 256, "
          "'num_attention_heads': 16, 'num_key_value_heads': 8, 'global_head_dim': 512, "
          "'num_global_key_value_heads': 2, 'sliding_window': 1024, "
          "'layer_types': ['sliding_attention', 'sliding_attention', 'full_attention']}",
          "1", 4 * KIB },
        { "{'model_type': 'deepseek_v4', 'hidden_size': 4096, 'num_hidden_layers': 3, "
          "'num_attention_heads': 64, 'num_key_value_heads': 1, 'head_dim': 512, "
          "'sliding_window': 128, 'index_head_dim': 128, 'compress_ratios': [0, 4, 128]}",
          "8", (512 + 128) * 2 / 4 + 512 * 2 / 128 },
        { "{'model_type': 'glm_moe_dsa', 'hidden_size': 6144, 'num_hidden_layers': 2, "
          "'num_attention_heads': 64, 'kv_lora_rank': 512, 'qk_rope_head_dim': 64, "
          "'index_head_dim': 128, 'indexer_types': ['full', 'shared']}",
          "8", (2 * (512 + 64) + 128) * 2UL },
    };

    write_model(LLAMA(0), "src");
    EACH (item, cases) {
        write_config(item->config);
        json_object *result =
            json_result(REQUANT(FIT("--device", "910B", "--count", item->count, "--json")));
        cr_assert_eq(figure(result, BF16_OPTION, "kv_bytes_per_token"), item->bytes, "%s",
                     item->config);
    }
    write_config("{'hidden_size': 64, 'num_hidden_layers': 2, 'num_attention_heads': 4, "
                 "'hybrid_override_pattern': 'M*'}");
    EXPECT_REMARK(REQUANT(FIT("--device", "910B")), "hybrid_override_pattern");
}

/* Three layers in four keep 1,024 tokens of 512 bytes, and the fourth all of them. */
Test(fit, a_window_costs_a_token_only_until_it_is_full)
{
    write_model(LLAMA(0), "src");
    write_config("{'model_type': 'llama4_text', 'hidden_size': 128, 'num_hidden_layers': 4, "
                 "'num_attention_heads': 1, 'attention_chunk_size': 1024}");
    for (size_t mib = 1139; mib <= 1141; mib += 2) {
        json_object *result =
            json_result(REQUANT(FIT("--device-memory", text("%zuM", mib), "--json")));
        size_t room = mib * MIB - count_at(result, "/allowance_bytes") -
                      figure(result, BF16_OPTION, "weight_bytes");
        double tokens = (double)figure(result, BF16_OPTION, "kv_tokens");
        cr_assert_eq(tokens > 1024, mib == 1141);
        cr_assert_leq(512 * (tokens + 3 * fmin(tokens, 1024)), (double)room);
        cr_assert_gt(512 * (tokens + 1 + 3 * fmin(tokens + 1, 1024)), (double)room);
    }
}

Test(fit, says_when_a_4_bit_release_is_smaller_than_any_option)
{
    write_config("{'model_type': 'gpt_oss', 'num_hidden_layers': 2, 'hidden_size': 2880, "
                 "'intermediate_size': 2880, 'num_attention_heads': 64, 'vocab_size': 1024, "
                 "'num_local_experts': 32, 'num_experts_per_tok': 4, "
                 "'quantization_config': {'quant_method': 'mxfp4'}}");
    expect_text(expect_success(REQUANT(FIT("--device", "H100")))->out, "less than in 8 bits");
    write_config(QWEN_32B);
    expect_no_text(expect_success(REQUANT(FIT("--device", "H100")))->out, "less than in 8 bits");
}

Test(fit, a_tower_that_has_no_table_needs_its_weights)
{
    write_config(
        "{'model_type': 'gemma3', 'text_config': {}, 'vision_config': {'vision_use_head': false}}");
    expect_success(REQUANT(FIT("--device", "A100")));
    write_config("{'model_type': 'gemma3', 'text_config': {}, 'vision_config': {'vision_use_head': "
                 "false}, 'audio_config': {}}");
    EXPECT_REFUSAL(REQUANT(FIT("--device", "A100")), "audio_config", "download it first");
}

Test(fit, a_model_that_cannot_be_quantized_has_its_other_rows)
{
    struct model *source = new_model(NULL);

    add_random(source, "h.0.attn.c_attn.weight", BF16, SHAPE(64, 192));
    write_model(source, "src");
    write_config("{'model_type': 'gpt2', 'n_embd': 64, 'n_layer': 1, 'n_head': 4}");
    json_object *result = json_result(REQUANT(FIT("--device", "A100", "--json")));
    cr_assert_eq(figure(result, BF16_OPTION, "weight_bytes"), 64UL * 192 * 2);
    cr_assert_not(figure(result, W8A8_OPTION, "supported"));
    expect_text(string_at(result, "/options/3/note"), "no layer is recognised");

    const char *report = expect_success(REQUANT(LIST("inspect", "src")))->out;
    expect_text(report, "no layer is recognised");
    expect_no_text(report, "rtn");
}

Test(fit, every_printed_command_is_accepted)
{
    static const char *const devices[] = { "300I-Duo", "910A", "910B", "V100", "B200", "BW1000" };
    static const char *const families[] = { "'llama'", "'qwen3_5'", "'gemma3'", "'glm4_moe'" };
    struct model *source = LLAMA(0);

    EACH (family, families) {
        set_config(source, "/model_type", *family);
        write_model(source, "src");
        EACH (device, devices) {
            json_object *result = json_result(REQUANT(FIT("--device", *device, "--json")));
            for (enum option option = FP16_OPTION; option <= W8A8_OPTION; option++) {
                char *rest = text("%s", string_at(result, text("/options/%d/command", option)));
                const char *words[16] = { 0 }, **next = words;
                if (!matches("requant", strsep(&rest, " ")))
                    continue;
                while (rest)
                    *next++ = strsep(&rest, " ");
                *next = "--dry-run";
                expect_success(REQUANT(words));
            }
        }
    }
}
