/* Static scales, and --layer. */
#include "tests/support/calibration.h"

#define SPIKED "layers.1.mlp.down_proj"

SUITE(schemes);

/* Gives channel 0 of the hidden states to token 7 alone, and lets it drive every input of SPIKED
 * to thousands of times the usual, so that no divisor can help. */
static void write_spiked_model(void)
{
    static const char *const writers[] = { "layers.0.self_attn.o_proj", "layers.0.mlp.down_proj",
                                           "layers.1.self_attn.o_proj" };
    struct model *source = LLAMA(0);

    for (size_t token = 0; token < 50; token++)
        set_value(weight_of(source, "embed_tokens"), token * 64, token == 7 ? 8 : 0);
    EACH (writer, writers)
        for (size_t col = 0; col < weight_of(source, *writer)->shape.dims[1]; col++)
            set_value(weight_of(source, *writer), col, 0);
    for (size_t row = 0; row < 96; row++) {
        set_value(weight_of(source, "layers.1.mlp.gate_proj"), row * 64, 10);
        set_value(weight_of(source, "layers.1.mlp.up_proj"), row * 64, 10);
    }
    write_model(source, "src");
    write_ids(4, 100);
}

static double kl_of_output(void)
{
    return number_at(json_result(REQUANT(EVAL("out", "--json"))), "/models/1/kl");
}

Test(schemes, a_layer_that_static_scales_would_ruin_is_dynamic_and_listed)
{
    write_spiked_model();
    struct run *run = expect_success(REQUANT(SMOOTH("--scheme", "w8a8-static")));
    struct model *output = read_output("out");
    double demoted = kl_of_output();

    expect_text(run->out, "not static");
    expect_text(run->out, "  model." SPIKED "\n");
    cr_assert_str_eq(stored_scheme(output, SPIKED), "w8a8");
    cr_assert_str_eq(stored_scheme(output, "layers.0.mlp.up_proj"), "w8a8-static");

    run =
        REQUANT(SMOOTH("--scheme", "w8a8-static", "--layer", "*.down_proj=w8a8-static", "--force"));
    expect_no_text(expect_success(run)->out, "not static");
    cr_assert_str_eq(stored_scheme(read_output("out"), SPIKED), "w8a8-static");
    cr_assert_gt(kl_of_output(), 10 * demoted);
}

Test(schemes, a_static_dry_run_is_an_upper_bound)
{
    write_spiked_model();
    json_object *plan =
        json_result(REQUANT(SMOOTH("--scheme", "w8a8-static", "--dry-run", "--json")));
    json_object *done = json_result(REQUANT(SMOOTH("--scheme", "w8a8-static", "--json")));

    cr_assert_eq(count_at(plan, "/layers/w8a8-static"), 14);
    cr_assert_eq(count_at(done, "/layers/w8a8-static"), 12);
    cr_assert_eq(count_at(done, "/layers/w8a8"), 2);
    cr_assert_str_eq(string_at(done, "/not_static/1"), "model." SPIKED);
    cr_assert_lt(count_at(done, "/output_bytes"), count_at(plan, "/output_bytes"));
}

Test(schemes, static_with_rtn_calibrates_but_does_not_smooth)
{
    struct model *source = write_inputs(LLAMA(0));

    set_value(weight_of(source, "layers.0.input_layernorm"), 3, 50);
    write_model(source, "src");
    expect_success(REQUANT(SMOOTH("--method", "rtn", "--layer", "*_proj=w8a8-static")));
    struct model *output = read_output("out");
    cr_assert_str_eq(stored_scheme(output, "layers.0.self_attn.q_proj"), "w8a8-static");
    expect_cast(weight_of(source, "layers.0.input_layernorm"),
                weight_of(output, "layers.0.input_layernorm"), BF16);
}

Test(schemes, the_last_choice_wins_and_widens_to_the_fused_group)
{
    static const char *const wanted[][2] = {
        { "layers.0.self_attn.q_proj", "fp8" },   { "layers.0.self_attn.v_proj", "fp8" },
        { "layers.1.self_attn.k_proj", "w8a8" },  { "layers.0.self_attn.o_proj", "float" },
        { "layers.1.self_attn.o_proj", "w8a16" }, { "layers.0.mlp.up_proj", "w8a8" },
        { "layers.1.mlp.gate_proj", "w8a16" },    { "layers.1.mlp.down_proj", "float" },
    };

    write_inputs(LLAMA(0));
    struct run *run =
        REQUANT(SMOOTH("--skip", "*.o_proj", "--layer", "re:.*\\.1\\..*(o|up)_proj=w8a16",
                       "--layer", "*.0.*.k_proj=fp8", "--layer", "*.1.*.down_proj=float"));
    EXPECT_REMARK(run, "also applies", "layers.0.self_attn.q_proj", "layers.1.mlp.gate_proj");
    struct model *output = read_output("out");
    EACH (each, wanted)
        cr_assert_str_eq(stored_scheme(output, (*each)[0]), (*each)[1], "%s", (*each)[0]);
    cr_assert_lt(kl_of_output(), 0.01);
}

/* vLLM would take a class for a fused layer before it looked for the layer's parts. */
Test(schemes, several_groups_never_target_a_class)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(QUANTIZE("--layer", "*.down_proj=w8a16")));
    json_object *groups = json_at(read_output("out")->config, "/quantization_config/config_groups");
    cr_assert_eq(json_object_object_length(groups), 2);
    expect_no_text(json_object_to_json_string(groups), "Linear");
}

Test(schemes, bad_choices_are_refused_before_calibration)
{
    write_inputs(LLAMA(0));
    EXPECT_EARLY_REFUSAL(SMOOTH("--layer", "*.down_proj"), "PATTERN=SCHEME");
    EXPECT_EARLY_REFUSAL(SMOOTH("--layer", "*.down_proj=int4"), "int4", "w8a16");
    EXPECT_EARLY_REFUSAL(SMOOTH("--layer", "down_proj=w8a8"), "matches no module");
    EXPECT_EARLY_REFUSAL(SMOOTH("--layer", "re:(=w8a8"), "re:(");
    EXPECT_EARLY_REFUSAL(SMOOTH("--layer", "*=float"), "every layer");
    EXPECT_REMARK(REQUANT(SMOOTH("--layer", "lm_head=w8a8")), "leaves lm_head float");
}
