/* --engine and --device. */
#include <sys/stat.h>

#include "tests/support/ascend.h"

SUITE(targets);

Test(targets, device_names_as_users_type_them)
{
    static const char *const cases[][3] = {
        { "310P", "ascend", "float16" },
        { "Ascend310P3", "ascend", "float16" },
        { "Atlas 300I Duo", "ascend", "float16" },
        { "300i-pro", "ascend", "float16" },
        { "910a", "ascend", "float16" },
        { "910B3", "ascend", "bfloat16" },
        { "800I-A2", "ascend", "bfloat16" },
        { "Huawei Atlas 800T A3", "ascend", "bfloat16" },
        { "910c", "ascend", "bfloat16" },
        { "910B4-1", "ascend", "bfloat16" },
        { "Ascend910_9391", "ascend", "bfloat16" },
        { "A3", "ascend", "bfloat16" },
        { "K100_AI", "compressed-tensors", "bfloat16" },
        { "hygon bw1000", "compressed-tensors", "bfloat16" },
        { "Tesla T4", "compressed-tensors", "float16" },
        { "NVIDIA GeForce RTX 4090", "compressed-tensors", "bfloat16" },
        { "mi300x", "compressed-tensors", "bfloat16" },
    };

    write_inputs(LLAMA(0));
    EACH (item, cases) {
        json_object *plan =
            json_result(REQUANT(SMOOTH("--device", (*item)[0], "--dry-run", "--json")));
        cr_assert_str_eq(string_at(plan, "/format"), (*item)[1], "%s", (*item)[0]);
        cr_assert_str_eq(string_at(plan, "/dtype"), (*item)[2], "%s", (*item)[0]);
    }
    EXPECT_EARLY_REFUSAL(QUANTIZE("--device", "91"), "'91'", "910B", "K100_AI");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--device", "Atlas"), "not a known device");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--engine", "tgi"), "mindie");
}

struct flags {
    const char *words[6], *phrase;
};

static const char *const *with_flags(const struct flags *flags)
{
    const char **words = zeroed(16 * sizeof *words), **next = words;

    for (const char *const *word = LIST("quantize", "src", "out", "--calib", IDS, "--dry-run");
         *word; word++)
        *next++ = *word;
    EACH (word, flags->words)
        *next++ = *word;
    return words;
}

Test(targets, what_does_not_load_is_refused_with_what_does)
{
    static const struct flags cases[] = {
        { { "--engine", "mindie", "--device", "A100" }, "--engine vllm" },
        { { "--engine", "vllm-ascend", "--device", "K100_AI" }, "--engine vllm" },
        { { "--engine", "vllm", "--device", "910A" }, "--engine mindie" },
        { { "--device", "310P", "--dtype", "bf16" }, "--dtype fp16" },
        { { "--device", "910A", "--dtype", "bf16" }, "--dtype fp16" },
        { { "--engine", "mindie", "--format", "compressed-tensors" }, "--format ascend" },
        { { "--engine", "vllm", "--format", "ascend" }, "--engine vllm-ascend" },
        { { "--device", "BW1000", "--format", "ascend" }, "--format compressed-tensors" },
        { { "--engine", "sglang", "--device", "H100", "--format", "ascend" },
          "--format compressed-tensors" },
        { { "--engine", "vllm-ascend", "--format", "ascend-legacy" }, "only MindIE" },
        { { "--device", "310P", "--format", "compressed-tensors" }, "--format ascend" },
        { { "--device", "910B", "--format", "compressed-tensors", "--scheme", "w8a8-static" },
          "no static" },
        { { "--device", "910B", "--format", "compressed-tensors", "--layer", "*.o_proj=w8a16" },
          "--format ascend" },
        { { "--device", "910B", "--scheme", "fp8" }, "--scheme w8a8" },
        { { "--engine", "sglang", "--format", "ascend", "--scheme", "fp8" }, "no FP8" },
        { { "--device", "K100_AI", "--scheme", "fp8" }, "no FP8" },
        { { "--device", "V100" }, "convert --dtype fp16" },
        { { "--device", "B200", "--scheme", "w8a8" }, "--scheme fp8" },
        { { "--device", "910A", "--scheme", "w8a8" }, "--scheme w8a8-static" },
        { { "--device", "910A", "--scheme", "w8a16" }, "--scheme w8a8-static" },
        { { "--device", "310P", "--scheme", "w8a16" }, "--scheme w8a8-static" },
        { { "--device", "910C", "--scheme", "w8a16" }, "800I A2" },
        { { "--device", "MI250", "--engine", "sglang" }, "--engine vllm" },
        { { "--engine", "vllm-ascend", "--device", "310P", "--scheme", "w8a16" },
          "--scheme w8a8-static" },
        { { "--format", "ascend", "--layer", "*.o_proj=w8a8-static" }, "cannot mix" },
    };

    write_inputs(LLAMA(0));
    EACH (item, cases)
        EXPECT_EARLY_REFUSAL(with_flags(item), "would not load", item->phrase);
    EXPECT_EARLY_REFUSAL(CONVERT("--engine", "mindie", "--dtype", "fp32"), "BF16 and FP16");
}

Test(targets, what_is_unconfirmed_draws_a_warning)
{
    static const struct flags cases[] = {
        { { "--device", "310P", "--scheme", "w8a8" }, "dynamic W8A8 is unconfirmed" },
        { { "--engine", "vllm", "--device", "310P", "--scheme", "w8a8" }, "accuracy problem" },
        { { "--engine", "mindie", "--scheme", "w8a16" }, "ATB backend" },
        { { "--engine", "sglang", "--device", "910B" }, "SGLang on Ascend" },
        { { "--engine", "sglang", "--scheme", "w8a8-static" }, "ignores static input scales" },
        { { "--device", "K100_AI", "--scheme", "w8a16" }, "only dynamic W8A8" },
        { { "--device", "Z100" }, "FP16 is the safe choice" },
        { { "--device", "A100", "--scheme", "fp8" }, "no FP8 arithmetic" },
        { { "--device", "MI250", "--scheme", "w8a8-static" }, "ROCm" },
    };

    write_inputs(LLAMA(0));
    EACH (item, cases)
        EXPECT_REMARK(REQUANT(with_flags(item)), "warning: for ", item->phrase);
}

Test(targets, what_is_known_to_load_passes_without_a_word)
{
    static const struct flags cases[] = {
        { .words = { "--device", "910B" } },
        { .words = { "--device", "910A" } },
        { .words = { "--device", "310P" } },
        { .words = { "--device", "B200" } },
        { .words = { "--device", "910B", "--scheme", "w8a8-static" } },
        { .words = { "--device", "910B", "--format", "compressed-tensors" } },
        { .words = { "--engine", "vllm-ascend", "--layer", "*.o_proj=w8a8-static" } },
        { .words = { "--engine", "vllm-ascend", "--device", "310P", "--scheme", "w8a8-static" } },
        { .words = { "--engine", "sglang", "--device", "K100_AI" } },
        { .words = { "--device", "BW1100", "--scheme", "fp8" } },
    };

    write_inputs(LLAMA(0));
    EACH (item, cases)
        expect_no_text(expect_success(REQUANT(with_flags(item)))->err, "warning: for ");
}

Test(targets, experts_are_dynamic)
{
    write_foreign(make_foreign(LLAMA(.experts = 2), "W8A8", "W8A8"), "src");
    expect_success(REQUANT(QUANTIZE("--engine", "vllm-ascend")));
    json_object *description = read_json("out/" DESCRIPTION);
    cr_assert_str_eq(string_at(description, "/" Q_PROJ ".weight"), "W8A8");
    cr_assert_str_eq(string_at(description, "/model.layers.0.mlp.experts.1.up_proj.weight"),
                     "W8A8_DYNAMIC");
    remove_tree("out");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--engine", "vllm-ascend", "--layer", "*.experts.*=w8a8-static"),
                         "cannot be static");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--engine", "vllm-ascend", "--scheme", "w8a16"),
                         "no W8A16 experts");
}

Test(targets, some_families_need_static_attention_under_mindie)
{
    static const char *const families[] = { "'glm4_moe'", "'qwen3_vl_moe'" };

    EACH (family, families) {
        start_case(*family);
        struct foreign source = make_foreign(LLAMA(.experts = 2), "W8A8", "W8A8_DYNAMIC");
        set_config(source.model, "/model_type", *family);
        write_foreign(source, "src");
        EXPECT_EARLY_REFUSAL(QUANTIZE("--engine", "mindie", "--scheme", "w8a8"),
                             "attention only as static");
        expect_success(REQUANT(QUANTIZE("--engine", "mindie", "--scheme", "w8a8", "--skip",
                                        "*.self_attn.*", "--dry-run")));
        expect_success(REQUANT(QUANTIZE("--engine", "mindie")));
    }
}

Test(targets, a_skip_widens_to_the_fused_group)
{
    write_model(LLAMA(0), "src");
    EXPECT_REMARK(REQUANT(QUANTIZE("--engine", "vllm-ascend", "--skip", K_PROJ)), Q_PROJ);
    cr_assert_str_eq(string_at(read_json("out/" DESCRIPTION), "/" Q_PROJ ".weight"), "FLOAT");
}

Test(targets, convert_takes_its_dtype_and_modes_from_the_device)
{
    struct model *source = write_inputs(LLAMA(.is_fp8 = true));

    umask(0);
    expect_text(expect_success(REQUANT(CONVERT("--device", "300I-Duo")))->out, "MindIE");
    cr_assert_str_eq(string_at(expect_converted(source, "out", F16)->config, "/torch_dtype"),
                     "float16");
    EXPECT_SOUND(VERIFY("out", "--engine", "mindie"));
    expect_success(REQUANT(CONVERT("--device", "910B", "--force")));
    expect_converted(source, "out", BF16);
}

Test(targets, mindie_limits_the_characters_of_the_resolved_path)
{
    write_model(LLAMA(0), "src");
    EXPECT_REFUSAL(REQUANT(LIST("quantize", "src", "模型", "--engine", "mindie")), "模型",
                   "0-9, A-Z");
    cr_assert(!exists("模型"));
    write_text("a b/file", "");
    make_link("plain", "a b");
    EXPECT_REFUSAL(REQUANT(LIST("convert", "src", "plain/new/out", "--engine", "mindie")),
                   "a b/new/out");
    EXPECT_REMARK(REQUANT(LIST("quantize", "src", "v1+2", "--format", "ascend")), "MindIE refuses");
    EXPECT_PROBLEM(VERIFY("v1+2", "--engine", "mindie"), "MindIE refuses");
    EXPECT_SOUND(VERIFY("v1+2", "--engine", "vllm-ascend"));
}

Test(targets, the_summary_says_how_to_serve)
{
    static const struct flags cases[] = {
        { { "--dtype", "fp16" }, "vllm serve out --dtype float16\n" },
        { { "--engine", "vllm-ascend" },
          "vllm serve out --dtype bfloat16 --quantization ascend\n" },
        { { "--engine", "sglang" },
          "--model-path out --dtype bfloat16 --quantization w8a8_int8\n" },
        { { "--device", "310P" }, "modelWeightPath to out, and leave torch_dtype at float16\n" },
    };

    write_inputs(LLAMA(0));
    EACH (item, cases)
        expect_text(expect_success(REQUANT(with_flags(item)))->out, item->phrase);
    expect_text(expect_success(REQUANT(LIST("quantize", "src", "it's $new")))->out,
                "vllm serve 'it'\\''s $new' --dtype");
}

Test(targets, bf16_for_no_device_notes_those_that_lack_it)
{
    static const char note[] = "have no BF16";

    write_model(LLAMA(0), "src");
    expect_text(expect_success(REQUANT(QUANTIZE("--dry-run", "--format", "ascend")))->out, note);
    expect_no_text(
        expect_success(REQUANT(QUANTIZE("--dry-run", "--format", "ascend", "--dtype", "fp16")))
            ->out,
        note);
    expect_no_text(expect_success(REQUANT(QUANTIZE("--dry-run", "--device", "910B")))->out, note);
    expect_no_text(expect_success(REQUANT(QUANTIZE("--dry-run")))->out, note);
}

Test(targets, verify_implies_the_engine_that_the_writer_did)
{
    write_model(LLAMA(0), "src");
    expect_success(REQUANT(QUANTIZE("--device", "昇腾910B", "--format", "compressed-tensors")));
    EXPECT_SOUND(VERIFY("out", "--device", "910B"));
    EXPECT_PROBLEM(VERIFY("out", "--device", "910B", "--engine", "mindie"), "does not read");
}
