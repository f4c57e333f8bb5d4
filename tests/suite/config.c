/* The output's config.json describes the output, and keeps all else. */
#include "tests/support/expect.h"

SUITE(config);

static const char *converted(const char *config, const char *dtype)
{
    write_model(LLAMA(.is_fp8 = true), "src");
    write_text("src/config.json", requoted(config));
    expect_success(REQUANT(CONVERT("--force", "--dtype", dtype)));
    return read_file("out/config.json").data;
}

static void expect_rewritten(const char *config, const char *wanted)
{
    expect_json(parse_json(converted(config, "fp16")), wanted);
}

Test(config, the_quantization_goes_from_each_of_its_places)
{
    expect_rewritten("{'a': 1, 'quantization_config': " BLOCK_FP8_RULES ", 'expert_dtype': 'fp8'}",
                     "{'a': 1, 'torch_dtype': 'float16'}");
    expect_rewritten("{'text_config': {'a': 1, 'quantization_config': " BLOCK_FP8_RULES "}}",
                     "{'text_config': {'a': 1}, 'torch_dtype': 'float16'}");
    expect_rewritten("{'compression_config': " BLOCK_FP8_RULES "}", "{'torch_dtype': 'float16'}");
    expect_rewritten("{'quantization_config': null}", "{'torch_dtype': 'float16'}");
}

Test(config, every_dtype_of_the_weights_is_updated)
{
    expect_rewritten("{'dtype': 'bfloat16', 'torch_dtype': 'bfloat16', 'mamba_ssm_dtype': "
                     "'float32', 'vision_config': {'dtype': 'bfloat16'}}",
                     "{'dtype': 'float16', 'torch_dtype': 'float16', 'mamba_ssm_dtype': "
                     "'float32', 'vision_config': {'dtype': 'float16'}}");
    expect_rewritten("{'dtype': 'bfloat16'}", "{'dtype': 'float16'}");
}

Test(config, a_nested_block_size_is_obeyed)
{
    struct model *source = new_model(NULL);

    set_config(source, "/text_config",
               "{'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [100, 100]}}");
    add_encoded(source, "a.weight", (struct encoding){ E4M3, F32, 100, 100, NULL },
                SHAPE(200, 200));
    check_convert(source);
}

Test(config, values_keep_their_spelling)
{
    static const char *const values[] = { "1e-06",     "10000.0", "0.1",  "Infinity",
                                          "-Infinity", "NaN",     "null", "9223372036854775807",
                                          "'模型/a'" };

    EACH (value, values)
        expect_text(converted(text("{'key': %s}", *value), "bf16"),
                    requoted(text("'key': %s,", *value)));
}

Test(config, quantize_keeps_the_other_keys)
{
    struct model *source = LLAMA(0);
    json_object *config = check_quantize(source, PROJECTIONS)->config;

    json_object_object_del(config, "quantization_config");
    cr_assert(json_object_equal(config, source->config));
}

Test(config, bom_and_crlf)
{
    struct model *source = LLAMA(.is_sharded = true);

    write_model(source, "src");
    write_text("src/config.json", "\xef\xbb\xbf{\r\n  \"a\": 1\r\n}\r\n");
    write_text("src/" INDEX_NAME, text("\xef\xbb\xbf%s\r\n", read_file("src/" INDEX_NAME).data));
    expect_success(REQUANT(CONVERT()));
    expect_json(expect_converted(source, "out", BF16)->config,
                "{'a': 1, 'torch_dtype': 'bfloat16'}");
}

Test(config, damaged_ones_are_refused)
{
    static const char *const cases[][2] = {
        { "", "empty" },
        { "{\n\"a\": 1,\n\"b\": }", "line 3" },
        { "{\"a\": 1", "bad JSON" },
        { "{\"a\": 1,\n}", "a comma after the last item" },
        { "{\"a\": 1 // one\n}", "a comment" },
        { "[1]", "expected an object" },
        { "{} {}", "after the end" },
        { "{\"a\": \"\xc4\xe3\"}", "not UTF-8" },
        { "<!DOCTYPE html>", "web page" },
        { "version https://git-lfs.github.com/spec/v1\n", "LFS" },
    };

    write_model(LLAMA(0), "src");
    EACH (item, cases) {
        write_text("src/config.json", (*item)[0]);
        EXPECT_EARLY_REFUSAL(CONVERT(), "src/config.json", (*item)[1]);
    }
}

Test(config, a_missing_one_is_a_warning)
{
    struct model *source = LLAMA(0);

    source->config = NULL;
    write_model(source, "src");
    EXPECT_REMARK(REQUANT(CONVERT()), "warning", "no config.json");
    cr_assert_null(expect_converted(source, "out", BF16)->config);
}
