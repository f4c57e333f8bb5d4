/* Calibrated runs as a whole. tests/interop checks their numbers against PyTorch. */
#include <math.h>

#include "tests/support/calibration.h"

SUITE(calibration);

Test(calibration, the_same_bytes_for_any_threads)
{
    static const char *const counts[] = { "1", "2", "5" };
    const char *folder = NULL, *scores = NULL;
    struct bytes statistics = { 0 };

    /* Several tiles of rows and of tokens, and two batches. */
    write_model(LLAMA(.layers = 1, .intermediate = 300), "src");
    write_ids(16, 150);
    EACH (count, counts) {
        expect_success(REQUANT(SMOOTH("--scheme", "w8a8-static", "--threads", *count)));
        struct run *run = expect_success(REQUANT(EVAL("out", "--json", "--threads", *count)));
        if (!folder) {
            folder = fingerprint("out");
            statistics = read_file(OWN_STATS);
            scores = run->out;
        }
        expect_fingerprint("out", folder);
        cr_assert(same_bytes(read_file(OWN_STATS), statistics));
        cr_assert_str_eq(run->out, scores);
        remove_tree("out");
    }
}

Test(calibration, smooth_on_built_in_text_is_the_default)
{
    struct model *source = write_inputs(LLAMA(0));

    write_letter_tokenizer();
    json_object *result = json_result(
        REQUANT(LIST("quantize", "src", "out", "--samples", "4", "--seq-len", "30", "--json")));
    cr_assert_str_eq(string_at(result, "/method"), "smooth");
    cr_assert_eq(count_at(result, "/calibration/samples"), 4);
    cr_assert_eq(count_at(result, "/calibration/tokens"), 120);
    expect_cast(weight_of(source, "norm"), weight_of(read_output("out"), "norm"), BF16);
}

Test(calibration, a_dry_run_estimates_and_writes_nothing)
{
    write_inputs(LLAMA(0));
    json_object *plan = json_result(REQUANT(SMOOTH("--dry-run", "--json")));
    cr_assert_eq(count_at(plan, "/calibration/tokens"), 120);
    cr_assert_gt(count_at(plan, "/calibration/memory_bytes"), MIB);
    expect_text(expect_success(REQUANT(SMOOTH("--dry-run")))->out, "estimated at");

    /* With a false clock, the estimate follows from the work alone. */
    const char *const *words = CALIBRATE("--dry-run", "--json", "--threads", "1");
    double brief = number_at(json_result(REQUANT(words, .variable = "FAKE_CLOCK=1")), "/seconds");
    write_ids(32, 512);
    double longer = number_at(json_result(REQUANT(words, .variable = "FAKE_CLOCK=1")), "/seconds");
    cr_assert(brief > 0 && longer > 2 * brief, "%g s and %g s", brief, longer);
    cr_assert(!exists("out") && !exists(STATS));

    write_ids(3, 40);
    cr_assert_eq(count_at(json_result(REQUANT(SMOOTH("--json"))), "/output_bytes"),
                 count_at(plan, "/output_bytes"));
}

Test(calibration, progress_gives_the_time_left)
{
    write_inputs(LLAMA(.layers = 6));
    EXPECT_REMARK(REQUANT(CALIBRATE(), .variable = "FAKE_CLOCK=1"), "calibrating", "of 6 layers",
                  " left");
}

Test(calibration, fp16_warns_of_the_layer_whose_activations_are_too_large)
{
    struct model *source = write_inputs(LLAMA(0));

    expect_no_text(expect_success(REQUANT(SMOOTH("--dtype", "fp16")))->err, "65504");
    multiply_weight(source, "layers.1.mlp.down_proj", 1e5); /* the weights still fit */
    write_model(source, "src");
    struct run *run = REQUANT(SMOOTH("--dtype", "fp16", "--force"));
    EXPECT_REMARK(run, "65504", "model.layers.1.mlp", "bf16");
    expect_no_text(run->err, "layers.0");
    expect_no_text(run->err, "self_attn");
    expect_no_text(expect_success(REQUANT(SMOOTH("--force")))->err, "65504");
}

static void expect_all_finite(const struct model *output)
{
    EACH_TENSOR (tensor, output)
        for (size_t i = 0; i < element_count(tensor->shape); i++)
            if (!isfinite(value_at(tensor, i)) ||
                (matches("*_scale", tensor->name) && value_at(tensor, i) <= 0))
                cr_assert_fail("%s%s has %g", current_case(), tensor->name, value_at(tensor, i));
}

Test(calibration, dead_channels_and_layers_and_identical_tokens_do_no_harm)
{
    static const char *const dtypes[] = { "bf16", "fp16" };
    struct model *source = LLAMA(0);
    const char *ids = "[7";

    set_value(weight_of(source, "layers.0.input_layernorm"), 5, 0);
    for (size_t row = 0; row < 64; row++)
        set_value(weight_of(source, "layers.0.mlp.down_proj"), row * 96, 0);
    fill(weight_of(source, "layers.1.self_attn.v_proj"), 0);
    fill(weight_of(source, "layers.1.post_attention_layernorm"), 0);
    for (int i = 0; i < 40; i++)
        ids = text("%s,7", ids);
    EACH (dtype, dtypes) {
        start_case(*dtype);
        write_model(source, "src");
        write_text(IDS, text("%s]", ids));
        expect_success(REQUANT(SMOOTH("--layer", "*_proj=w8a8-static", "--dtype", *dtype)));
        expect_all_finite(read_output("out"));
        expect_success(REQUANT(EVAL("out", "--max-kl", "0.02")));
    }
}

Test(calibration, an_fp8_source_needs_no_copy_between)
{
    write_inputs(LLAMA(.is_fp8 = true, .hidden = 192, .intermediate = 200));
    expect_success(REQUANT(SMOOTH()));
    cr_assert_str_eq(stored_scheme(read_output("out"), "layers.1.mlp.down_proj"), "w8a8");
    expect_success(REQUANT(EVAL("out", "--max-kl", "0.02")));
}

Test(calibration, a_prediction_layer_is_carried_but_neither_smoothed_nor_static)
{
    struct model *source = LLAMA(.layers = 3);

    set_config(source, "/num_hidden_layers", "2");
    write_inputs(source);
    expect_success(REQUANT(SMOOTH("--layer", "*_proj=w8a8-static")));
    struct model *output = read_output("out");
    expect_cast(weight_of(source, "layers.2.input_layernorm"),
                weight_of(output, "layers.2.input_layernorm"), BF16);
    cr_assert_str_eq(stored_scheme(output, "layers.1.mlp.up_proj"), "w8a8-static");
    cr_assert_str_neq(stored_scheme(output, "layers.2.mlp.up_proj"), "w8a8-static");
}

Test(calibration, storage_faults_leave_no_statistics)
{
    static const char *const faults[] = { "pwrite:1:ENOSPC", "pwrite:5:ENOSPC", "fsync:1:EIO",
                                          "rename:1:EIO" };

    write_inputs(LLAMA(0));
    EACH (fault, faults) {
        EXPECT_FAILURE(REQUANT(CALIBRATE(), .fault = *fault), STATS);
        cr_assert(!exists(STATS) && !exists(STATS ".partial"), "%s", *fault);
    }
    EXPECT_FAILURE(REQUANT(CALIBRATE(), .variable = "FAKE_FREE_BYTES=100"), "not enough space");
}

Test(calibration, a_mount_that_refuses_mappings_gives_the_same_bytes)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(SMOOTH()));
    const char *wanted = fingerprint("out");
    cr_assert(expect_success(REQUANT(SMOOTH("--force"), .fault = "mmap:0:ENODEV"))->was_struck);
    expect_fingerprint("out", wanted);
}

Test(calibration, a_shard_cut_short_meanwhile_is_an_error)
{
    write_inputs(LLAMA(0));
    struct run *run = REQUANT_STOPPED(CALIBRATE(), .fault = "pwrite:2:stop");
    resize_file("src/model.safetensors", 8 * KIB);
    EXPECT_FAILURE(finish_run(run), "src/model.safetensors");
    cr_assert(!exists(STATS));
}
