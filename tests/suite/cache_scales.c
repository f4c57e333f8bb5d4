/* --kv-cache. tests/interop/test_cache.py compares its scales with what transformers caches. */
#include "tests/support/ascend.h"
#include "tests/support/golden.h"
#include "tests/support/mixture.h"

SUITE(cache_scales);

#define INT8_CACHE "--kv-cache", "int8", "--engine", "vllm-ascend"
#define FP8_CACHE "--kv-cache", "fp8"

static double kl_of_output(void)
{
    return number_at(json_result(REQUANT(EVAL("out", "--json"))), "/models/1/kl");
}

Test(cache_scales, the_ascend_format_has_one_for_each_channel)
{
    size_t width = part_of(write_inputs(LLAMA(0)), K_PROJ, "weight")->shape.dims[0];

    expect_success(REQUANT(SMOOTH(INT8_CACHE)));
    struct model *output = read_ascend("out");
    expect_layout(part_of(output, K_PROJ, "kv_cache_scale"), BF16, SHAPE(width));
    for (size_t i = 0; i < width; i++)
        cr_assert_eq(value_at(part_of(output, K_PROJ, "kv_cache_offset"), i), 0);
    json_object *description = read_json("out/" DESCRIPTION);
    for (const char *const *key =
             LIST("/kv_cache_type", "/kv_quant_type", "/" K_PROJ ".kv_cache_scale");
         *key; key++)
        cr_assert_str_eq(string_at(description, *key), "C8");
    EXPECT_SOUND(VERIFY("out", "--engine", "vllm-ascend"));
    EXPECT_REFUSAL(REQUANT(SMOOTH("--engine", "vllm-ascend")), "kv-cache was");
}

Test(cache_scales, eval_and_verify_go_by_the_stored_scales)
{
    write_inputs(LLAMA(0));
    expect_text(expect_success(REQUANT(SMOOTH(FP8_CACHE)))->out, "--kv-cache-dtype fp8");
    double sound = kl_of_output();
    struct model *output = read_output("out");
    struct tensor *scale = get_tensor(output, "model.layers.0.self_attn.v_scale");

    remove_tree("out");
    set_value(scale, 0, value_at(scale, 0) / 100);
    write_model(output, "out");
    cr_assert_gt(kl_of_output(), 3 * sound);

    set_value(scale, 0, 0);
    write_model(output, "out");
    EXPECT_PROBLEM(VERIFY("out"), "v_scale", "positive");
    EXPECT_REFUSAL(REQUANT(EVAL("out")), "v_scale");

    drop_tensor(output, scale->name);
    write_model(output, "out");
    EXPECT_PROBLEM(VERIFY("out"), "v_scale is missing");
    EXPECT_REFUSAL(REQUANT(EVAL("out")), "v_scale is missing");
}

Test(cache_scales, statistics_from_a_file_give_the_same)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(SMOOTH(INT8_CACHE)));
    const struct tensor *own = part_of(read_ascend("out"), K_PROJ, "kv_cache_scale");

    expect_success(REQUANT(CALIBRATE()));
    expect_success(REQUANT(FROM_STATS(INT8_CACHE, "--force")));
    cr_assert_arr_eq(part_of(read_ascend("out"), K_PROJ, "kv_cache_scale")->data, own->data,
                     tensor_bytes(own));
}

Test(cache_scales, only_layers_with_a_cache_get_them)
{
    write_inputs(model_of_record(read_record("qwen3.5")));
    expect_success(REQUANT(BEST(FP8_CACHE)));
    struct model *output = read_output("out");
    cr_assert_null(find_tensor(output, "model.language_model.layers.0.self_attn.k_scale"));
    get_tensor(output, "model.language_model.layers.3.self_attn.k_scale");
    EXPECT_SOUND(VERIFY("out"));
}

Test(cache_scales, fit_halves_the_cache)
{
    write_model(LLAMA(0), "src");
    json_object *fit =
        json_result(REQUANT(LIST("fit", "src", "--device", "H100", FP8_CACHE, "--json")));
    cr_assert_eq(count_at(fit, "/options/1/kv_bytes_per_token"),
                 2 * count_at(fit, "/options/3/kv_bytes_per_token"));
    expect_text(string_at(fit, "/options/3/command"), "--kv-cache fp8");
}

Test(cache_scales, what_no_server_reads_is_refused_early)
{
    write_inputs(LLAMA(0));
    EXPECT_EARLY_REFUSAL(SMOOTH("--kv-cache", "int8"), "no INT8 cache", "--kv-cache fp8");
    EXPECT_EARLY_REFUSAL(SMOOTH(FP8_CACHE, "--device", "910B"), "no FP8 cache", "--kv-cache int8");
    EXPECT_EARLY_REFUSAL(SMOOTH(INT8_CACHE, "--device", "310P"), "no quantized KV cache");
    EXPECT_EARLY_REFUSAL(SMOOTH("--kv-cache", "int4"), "is not one of");
    EXPECT_EARLY_REFUSAL(SMOOTH(INT8_CACHE, "--scheme", "w4a16"), "only in different formats");
    write_inputs(model_of_record(read_record("gpt-oss")));
    EXPECT_EARLY_REFUSAL(SMOOTH(INT8_CACHE), "ignores the sliding window");
    remove_tree("src");
    write_inputs(MIXTURE(0));
    EXPECT_REFUSAL(REQUANT(LIST("fit", "src", "--device", "H100", FP8_CACHE)), "latent attention");
    EXPECT_EARLY_REFUSAL(SMOOTH(INT8_CACHE), "latent attention");
}
