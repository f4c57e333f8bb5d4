/* What an output keeps of a source that is quantized already, or has an adapter. */
#include "tests/support/ascend.h"

SUITE(carried);

static void expect_same_codes(const struct model *a, const struct model *b, const char *module)
{
    const struct tensor *first = part_of(a, module, "weight"),
                        *second = part_of(b, module, "weight");

    cr_assert_eq(first->dtype, second->dtype, "%s", module);
    cr_assert_arr_eq(first->data, second->data, tensor_bytes(first), "%s", module);
}

Test(carried, fp8_layers_stay_fp8_or_are_named)
{
    write_model(LLAMA(0), "floats");
    expect_success(REQUANT(
        LIST("quantize", "floats", "src", "--method", "rtn", "--layer", "*.down_proj=fp8")));

    struct run *run =
        EXPECT_REMARK(REQUANT(LIST("quantize", "src", "out")), "own codes: 14 layers");
    expect_no_text(run->err, "rounded again");
    expect_same_codes(read_output("src"), read_output("out"), DOWN_PROJ);
    expect_same_codes(read_output("src"), read_output("out"), Q_PROJ);

    remove_tree("out");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--format", "ascend"), DOWN_PROJ " is FP8", "--scheme w8a8");
    EXPECT_REMARK(REQUANT(QUANTIZE("--format", "ascend", "--scheme", "w8a8")),
                  "own codes: 12 layers", "rounded again", DOWN_PROJ);
}

Test(carried, int8_in_groups_is_said_to_be_rounded_again)
{
    struct model *source = new_model(
        "{'quant_method': 'compressed-tensors', 'config_groups': {'g': {'targets': "
        "['Linear'], 'weights': {'num_bits': 8, 'strategy': 'group', 'group_size': 16}}}}");

    add_encoded(source, Q_PROJ ".weight", (struct encoding){ I8, BF16, 1, 16, "weight_scale" },
                SHAPE(8, 64));
    write_model(source, "src");
    expect_no_text(
        EXPECT_REMARK(REQUANT(LIST("quantize", "src", "out")), "rounded again", Q_PROJ)->err,
        "own codes");
}

Test(carried, a_rotation_for_draft_models_is_kept_or_named)
{
    static const char optional[] =
        "{'quarot': {'rotation_map': {'global_rotation': 'r.safetensors'}}}";
    struct foreign source = make_foreign(LLAMA(0), "W8A8_DYNAMIC", "W8A8_DYNAMIC");

    json_object_object_add(source.description, "is_rot_used", json_object_new_boolean(true));
    json_object_object_add(source.description, "optional", parse_json(optional));
    json_object_object_add(source.description, "kv_cache_type", json_object_new_string("C8"));
    write_foreign(source, "src");

    EXPECT_REMARK(REQUANT(QUANTIZE("--engine", "vllm-ascend")), "KV-cache scales are left out");
    json_object *description = read_json("out/" DESCRIPTION);
    cr_assert(json_object_get_boolean(json_at(description, "/is_rot_used")));
    expect_json(json_at(description, "/optional"), optional);
    cr_assert(!json_at(description, "/kv_cache_type"));
    EXPECT_REMARK(REQUANT(QUANTIZE("--force")), "is_rot_used");
}

Test(carried, expert_dtype_stays_beside_quantized_experts)
{
    struct model *source = LLAMA(.is_fp8 = true);

    set_config(source, "/expert_dtype", "'fp8'");
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE()));
    cr_assert_str_eq(string_at(read_json("out/config.json"), "/expert_dtype"), "fp8");
}

Test(carried, a_model_with_an_adapter_is_smoothed_only_if_asked)
{
    write_inputs(LLAMA(0));
    write_letter_tokenizer();
    write_text("src/adapter_config.json", "{}");
    write_raw_shard("src/adapter_model.safetensors", "{}", 0);

    json_object *result =
        json_result(EXPECT_REMARK(REQUANT(LIST("quantize", "src", "out", "--json")), "adapter"));
    cr_assert_str_eq(string_at(result, "/method"), "rtn");
    EXPECT_SOUND(VERIFY("out"));
    result = json_result(
        EXPECT_REMARK(REQUANT(BEST("--json", "--force")), "adapter beside them will give wrong"));
    cr_assert_str_eq(string_at(result, "/method"), "best");
}

Test(carried, fp8_is_rounded_once_and_not_calibrated)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(QUANTIZE("--scheme", "fp8")));
    const char *rounded = fingerprint("out");

    EXPECT_REMARK(REQUANT(BEST("--scheme", "fp8", "--force")), "using --method rtn");
    expect_fingerprint("out", rounded);
    cr_assert(!exists(OWN_STATS));
}

Test(carried, a_text_in_the_output_folder_is_refused)
{
    write_inputs(LLAMA(0));
    move_file(IDS, "out/config.json");
    EXPECT_REFUSAL(REQUANT(LIST("quantize", "src", "out", "--calib", "out/config.json", "--force")),
                   "out/config.json", "output folder");
}

Test(carried, statistics_that_change_during_the_run_fail_it)
{
    write_inputs(LLAMA(.is_sharded = true));
    expect_success(REQUANT(CALIBRATE()));
    struct run *run = REQUANT_STOPPED(FROM_STATS("--threads", "1"), .fault = "rename:2:stop");

    set_modified(STATS, 1000);
    EXPECT_FAILURE(finish_run(run), STATS, "changed while in use");
    expect_unfinished("out");
}
