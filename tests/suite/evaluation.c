/* What `eval` reports. tests/interop checks its numbers against PyTorch. */
#include <math.h>
#include <string.h>

#include "tests/support/calibration.h"

SUITE(evaluation);

/* Without smoothing, its one huge input channel leaves layer 1's MLP no steps for the others. */
static struct model *sensitive_model(void)
{
    struct model *source = LLAMA(.layers = 3);

    set_value(weight_of(source, "layers.1.post_attention_layernorm"), 9, 300);
    for (size_t row = 0; row < 96; row++) {
        set_value(weight_of(source, "layers.1.mlp.gate_proj"), row * 64 + 9, 0);
        set_value(weight_of(source, "layers.1.mlp.up_proj"), row * 64 + 9, 0);
    }
    return source;
}

static json_object *evaluate_rounded(struct model *source)
{
    write_inputs(source);
    expect_success(REQUANT(QUANTIZE("--force")));
    return json_at(json_result(REQUANT(EVAL("out", "--json"))), "/models/1");
}

Test(evaluation, a_uniform_model_has_the_perplexity_of_its_vocabulary)
{
    struct model *source = LLAMA(0);

    fill(get_tensor(source, "lm_head.weight"), 0);
    write_inputs(source);
    write_model(source, "copy");
    json_object *result = json_result(REQUANT(EVAL("copy", "--json", "--samples", "2")));
    cr_assert_eq(count_at(result, "/tokens"), 80);
    cr_assert_eq(json_object_array_length(json_at(result, "/models")), 2);
    cr_assert_str_eq(string_at(result, "/models/0/path"), "src");
    cr_assert_str_eq(string_at(result, "/models/1/path"), "copy");
    cr_assert_float_eq(number_at(result, "/models/1/perplexity"), 50, 1e-3);
    cr_assert_eq(number_at(result, "/models/1/kl"), 0);
    cr_assert_eq(number_at(result, "/models/1/top1"), 1);
    cr_assert_str_eq(string_at(result, "/models/1/verdict"), "excellent");
}

Test(evaluation, the_sensitive_layer_ranks_worst_until_it_is_smoothed)
{
    json_object *rounded = evaluate_rounded(sensitive_model());

    cr_assert_str_eq(string_at(rounded, "/layers/0/name"), "model.layers.1.mlp");
    cr_assert_eq(json_object_array_length(json_at(rounded, "/layers")), 6);
    cr_assert_gt(number_at(rounded, "/layers/0/error"), 0.15);
    cr_assert_lt(number_at(rounded, "/layers/1/error"), 0.05);

    expect_success(REQUANT(SMOOTH("--force")));
    json_object *smoothed = json_at(json_result(REQUANT(EVAL("out", "--json"))), "/models/1");
    cr_assert_lt(number_at(smoothed, "/layers/0/error"), 0.05);
    cr_assert_lt(number_at(smoothed, "/kl"), number_at(rounded, "/kl") / 10);
}

Test(evaluation, errors_are_relative_to_scale)
{
    struct model *source = sensitive_model();
    double error = number_at(evaluate_rounded(source), "/layers/0/error");

    multiply_weight(source, "layers.1.mlp.down_proj", 128);
    multiply_weight(source, "layers.2.mlp.down_proj", 16384);
    json_object *scaled = evaluate_rounded(source);
    cr_assert_str_eq(string_at(scaled, "/layers/0/name"), "model.layers.1.mlp");
    cr_assert_float_eq(number_at(scaled, "/layers/0/error"), error, error / 100);
}

Test(evaluation, words_everywhere_and_bars_on_a_terminal)
{
    evaluate_rounded(sensitive_model());
    const char *piped = expect_success(REQUANT(EVAL("out")))->out;
    expect_text(piped, "The result is ");
    expect_text(piped, "model.layers.1.mlp");
    expect_text(piped, "over 15% bad");
    expect_no_text(piped, "#");

    struct run *run = REQUANT(EVAL("out", "--quiet"), .columns = 80, .stdout_is_terminal = true);
    EXPECT_REMARK(run, "%  ##############################\r\n");
    expect_no_text(strstr(run->err, "#\r\n"), "##########");
}

Test(evaluation, max_kl_is_a_gate_that_still_prints)
{
    double kl = number_at(evaluate_rounded(LLAMA(0)), "/kl");

    expect_success(REQUANT(EVAL("out", "--max-kl", text("%g", kl * 1.01))));
    struct run *run = REQUANT(EVAL("src", "out", "--json", "--max-kl", text("%g", kl * 0.99)));
    cr_assert_eq(run->status, 1);
    expect_text(run->err, "out: its KL");
    expect_no_text(run->err, "src: its KL");
    cr_assert_eq(number_at(printed_by(run), "/models/2/kl"), kl);

    EXPECT_REFUSAL(REQUANT(EVAL("--max-kl", "1")), "second folder");
    EXPECT_REFUSAL(REQUANT(EVAL("out", "--max-kl", "nan")), "--max-kl");
    EXPECT_REFUSAL(REQUANT(EVAL("out", "--max-kl", "-1")), "--max-kl");
}

Test(evaluation, nan_fails_and_ranks_worst)
{
    struct model *source = write_inputs(LLAMA(0));

    set_value(weight_of(source, "layers.1.self_attn.v_proj"), 0, NAN);
    write_model(source, "bad");
    struct run *run = REQUANT(EVAL("bad", "--json"));
    json_object *result = printed_by(run);
    cr_assert_eq(run->status, 1);
    expect_text(run->err, "bad: gives NaN");
    cr_assert_str_eq(string_at(result, "/models/1/verdict"), "broken");
    cr_assert_str_eq(string_at(result, "/models/1/layers/0/name"), "model.layers.1.self_attn");
}

/* Rounding to INT8 must not turn a NaN into a number. */
Test(evaluation, nan_before_a_quantized_layer_fails_too)
{
    static const char *const schemes[] = { "*_proj=w8a8", "*_proj=w8a8-static", "*_proj=fp8" };

    EACH (scheme, schemes) {
        start_case(*scheme);
        write_inputs(LLAMA(0));
        expect_success(REQUANT(SMOOTH("--layer", *scheme)));
        struct model *output = read_output("out");
        set_value(weight_of(output, "layers.0.post_attention_layernorm"), 0, NAN);
        write_model(output, "bad");
        struct run *run = REQUANT(EVAL("bad"));
        cr_assert_eq(run->status, 1, "%s%s", current_case(), run->out);
        expect_text(run->err, "bad: gives NaN");
    }
}

Test(evaluation, other_shapes_are_compared_only_as_far_as_they_can_be)
{
    write_inputs(LLAMA(0));
    write_model(LLAMA(.layers = 3, .hidden = 128, .is_tied = true), "larger");
    write_model(LLAMA(.layers = 1), "shallow");
    write_model(LLAMA(.vocabulary = 51), "foreign");
    json_object *alone = json_result(REQUANT(LIST("eval", "larger", "--text", IDS, "--json")));
    json_object *beside = json_result(REQUANT(EVAL("shallow", "larger", "--json")));
    cr_assert_eq(number_at(beside, "/models/2/perplexity"),
                 number_at(alone, "/models/0/perplexity"));
    expect_text(expect_success(REQUANT(EVAL("larger")))->out, "cannot be compared one by one");
    EXPECT_REFUSAL(REQUANT(EVAL("foreign")), "foreign", "vocabulary");
    EXPECT_REFUSAL(REQUANT(EVAL("absent")), "absent");
}

Test(evaluation, a_static_layer_without_its_scale_is_refused)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(SMOOTH("--layer", "*_proj=w8a8-static")));
    struct model *output = read_output("out");
    get_tensor(output, "model.layers.1.mlp.up_proj.input_scale")->name = "other";
    write_model(output, "bad");
    EXPECT_REFUSAL(REQUANT(EVAL("bad")), "layers.1.mlp.up_proj", "input_scale");
}

Test(evaluation, built_in_text_needs_only_a_tokenizer)
{
    write_model(LLAMA(0), "src");
    write_letter_tokenizer();
    json_object *result = json_result(REQUANT(LIST("eval", "src", "--seq-len", "20", "--json")));
    cr_assert_eq(count_at(result, "/tokens"), 8 * 20);
}
