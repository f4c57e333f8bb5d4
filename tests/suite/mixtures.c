/* Calibrating mixtures of experts. tests/interop checks their numbers against transformers. */
#include <math.h>
#include <string.h>

#include "tests/support/calibration.h"
#include "tests/support/mixture.h"

SUITE(mixtures);

Test(mixtures, the_same_bytes_for_any_threads)
{
    static const char *const counts[] = { "1", "2", "5" };
    const char *folder = NULL, *scores = NULL;

    write_model(MIXTURE(.width = 300), "src");
    write_ids(16, 150); /* two batches */
    EACH (count, counts) {
        expect_success(REQUANT(SMOOTH("--scheme", "w8a8-static", "--threads", *count)));
        struct run *run = expect_success(REQUANT(EVAL("out", "--json", "--threads", *count)));
        folder = folder ? folder : fingerprint("out");
        scores = scores ? scores : run->out;
        expect_fingerprint("out", folder);
        cr_assert_str_eq(run->out, scores);
        remove_tree("out");
    }
}

/* Divisors other than 1 would change the columns of down_proj, and so its codes. */
static bool is_only_rounded(const struct model *smooth, const struct model *rounded, size_t expert)
{
    const char *module = text("layers.1.mlp.experts.%zu.down_proj", expert);
    struct tensor *codes = weight_of(smooth, module);

    return memcmp(codes->data, weight_of(rounded, module)->data, tensor_bytes(codes)) == 0;
}

Test(mixtures, an_expert_that_is_never_picked_is_only_rounded)
{
    struct model *source = MIXTURE(.experts = 3);

    set_value(get_tensor(source, "model.layers.1.mlp.gate.e_score_correction_bias"), 1, -10);
    write_inputs(source);
    expect_success(REQUANT(QUANTIZE()));
    struct model *rounded = read_output("out");

    /* The other two take all 120 tokens, and the 128 that calibration runs alone. */
    EXPECT_REMARK(REQUANT(SMOOTH("--scheme", "w8a8-static", "--force")),
                  "least 0, median 248, most 248", "1 of 3 experts", "layers.1.mlp.experts.1 (0)");
    struct model *output = read_output("out");
    cr_assert(is_only_rounded(output, rounded, 1));
    cr_assert(!is_only_rounded(output, rounded, 0) && !is_only_rounded(output, rounded, 2));
    EACH_TENSOR (tensor, output)
        for (size_t i = 0; matches("*_scale", tensor->name) && i < element_count(tensor->shape);
             i++)
            cr_assert(isfinite(value_at(tensor, i)) && value_at(tensor, i) > 0, "%s", tensor->name);
}

static const bool families[] = { false, true };

Test(mixtures, a_prediction_layer_is_static_like_the_others)
{
    EACH (is_ernie, families) {
        const char *layer = predictor_of(*is_ernie) + strlen("model.");
        const char *joiner = *is_ernie ? "mtp_linear_proj.0" : "layers.2.eh_proj";
        start_case(layer);
        struct model *source = write_inputs(MIXTURE(.is_ernie = *is_ernie, .predicts = true));
        json_object *plan =
            json_result(REQUANT(SMOOTH("--scheme", "w8a8-static", "--dry-run", "--json")));
        json_object *result = json_result(REQUANT(SMOOTH("--scheme", "w8a8-static", "--json")));
        cr_assert_eq(count_at(plan, "/tensors"), count_at(result, "/tensors"));

        struct model *output = read_output("out");
        EACH_TENSOR (tensor, source)
            get_tensor(output, tensor->name);
        cr_assert_str_eq(stored_scheme(output, "layers.1.self_attn.o_proj"), "w8a8-static");
        cr_assert_str_eq(stored_scheme(output, text("%s.self_attn.o_proj", layer)), "w8a8-static");
        expect_cast(weight_of(source, joiner), weight_of(output, joiner), BF16);
        cr_assert(is_ignored(output, text("model.%s", joiner)));
        expect_success(REQUANT(LIST("verify", "out", "--engine", "vllm")));
    }
}

static const struct ascend_case {
    const char *flag, *value, *scheme;
    const char *description, *attention_key;
    const char *attention; /* the type of o_proj */
} ascend_cases[] = {
    { "--format", "ascend", "w8a8", "", "w8a8_dynamic", "W8A8_DYNAMIC" },
    { "--format", "ascend-legacy", "w8a8", "_w8a8_dynamic", "w8a8_dynamic", "W8A8_DYNAMIC" },
    { "--format", "ascend", "w8a8-static", "", "w8a8", "W8A8" },
    { "--format", "ascend-legacy", "w8a8-static", "_w8a8_dynamic", "w8a8", "W8A8" },
    { "--engine", "mindie", "w8a8-static", "", "w8a8", "W8A8" },
};

static void check_ascend_case(const struct ascend_case *item, bool is_ernie)
{
    struct model *source = write_inputs(MIXTURE(.is_ernie = is_ernie, .predicts = true));

    expect_success(REQUANT(SMOOTH(item->flag, item->value, "--scheme", item->scheme)));
    json_object *config = read_json("out/config.json");
    json_object *types = read_json(text("out/quant_model_description%s.json", item->description));
    cr_assert_str_eq(string_at(config, "/quantize"), "w8a8_dynamic");
    cr_assert_str_eq(string_at(config, is_ernie ? "/attn_quantize" : "/mla_quantize"),
                     item->attention_key, "%s", current_case());
    cr_assert_str_eq(string_at(config, "/mtp_quantize"), is_ernie ? "" : "w8a8_dynamic");
    EACH_TENSOR (tensor, source) {
        const char *name = tensor->name, *wanted = "W8A8_DYNAMIC";
        if (!matches("*.@([qkvo]|q_[ab]|kv_a|gate|up|down)_proj*.weight", name))
            wanted = "FLOAT";

        else if (matches("*.self_attn.*", name))
            wanted = item->attention;
        cr_assert_str_eq(string_at(types, text("/%s", name)), wanted, "%s%s", current_case(), name);
    }
    struct run *run = expect_success(REQUANT(LIST("verify", "out", "--engine", "mindie")));
    expect_no_text(text("%s%s", run->out, run->err), "unconfirmed");
}

Test(mixtures, ascend_folders_suit_mindie_with_their_prediction_layers)
{
    EACH (is_ernie, families)
        EACH (item, ascend_cases) {
            start_case(text("%s %s %s", predictor_of(*is_ernie), item->value, item->scheme));
            check_ascend_case(item, *is_ernie);
        }
}

Test(mixtures, only_mindie_needs_float_for_a_prediction_layer_that_is_not_understood)
{
    struct model *source = MIXTURE(.predicts = true);

    add_random(source, "model.layers.2.novel_norm.weight", BF16, SHAPE(64));
    write_inputs(source);
    EXPECT_REMARK(REQUANT(SMOOTH("--scheme", "w8a8-static", "--engine", "mindie")),
                  "prediction layer stays float");
    expect_success(REQUANT(SMOOTH("--scheme", "w8a8-static", "--engine", "vllm-ascend", "--format",
                                  "ascend", "--force")));
    cr_assert_str_eq(string_at(read_json("out/quant_model_description.json"),
                               "/model.layers.2.self_attn.o_proj.weight"),
                     "W8A8_DYNAMIC");
}

Test(mixtures, a_release_without_tokenizer_json_is_told_how_to_make_ids)
{
    struct model *source = MIXTURE(0);

    set_config(source, "/model_type", "'kimi_k2'");
    write_inputs(source);
    write_text("src/tiktoken.model", "IQ== 0\n");
    EXPECT_REFUSAL(REQUANT(LIST("calibrate", "src", STATS)), "input_ids", "python -c");
    EXPECT_EARLY_REFUSAL(LIST("quantize", "src", "out", "--scheme", "w8a8-static"), "python -c");
    EXPECT_REMARK(REQUANT(LIST("quantize", "src", "out", "--dry-run")), "rtn", "input_ids");
    cr_assert_str_eq(string_at(json_result(REQUANT(SMOOTH("--json"))), "/method"), "smooth");
}

static void scale_weights(struct model *source, const char *glob, double factor)
{
    EACH_TENSOR (tensor, source)
        for (size_t i = 0;
             matches(text("*.%s.weight", glob), tensor->name) && i < element_count(tensor->shape);
             i++)
            set_value(tensor, i, value_at(tensor, i) * factor);
}

Test(mixtures, a_dead_expert_is_only_rounded)
{
    struct model *source = MIXTURE(.experts = 2);

    scale_weights(source, "experts.1.*", 1e-9);
    write_inputs(source);
    expect_success(REQUANT(QUANTIZE()));
    struct model *rounded = read_output("out");
    EXPECT_REMARK(REQUANT(SMOOTH("--force")), "all but zero", "experts.1.down_proj");
    cr_assert(is_only_rounded(read_output("out"), rounded, 1));
    cr_assert(!is_only_rounded(read_output("out"), rounded, 0));
}

/* Not for MindIE: a dead linear with a bias cannot be static, and MindIE would drop its bias. */
static void expect_sound_output(const char *method, const char *dtype)
{
    struct run *run = REQUANT(SMOOTH("--method", method, "--dtype", dtype, "--scheme",
                                     "w8a8-static", "--engine", "vllm-ascend", "--force"));

    expect_no_text(expect_success(run)->err, "too alike");
    expect_success(REQUANT(LIST("verify", "out")));
    cr_assert_lt(number_at(json_result(REQUANT(EVAL("out", "--json"))), "/models/1/kl"), 1e-3, "%s",
                 current_case());
}

Test(mixtures, no_dead_layer_fails_a_run)
{
    static const char *const globs[] = { "layers.0.mlp.*", "experts.1.*", "layers.0.self_attn.*",
                                         "layers.0.self_attn.k_proj", "layers.1.*_layernorm" };
    static const double factors[] = { 0, 1e-9, 1e-20 };

    EACH (glob, globs)
        EACH (factor, factors) {
            struct model *source = MIXTURE(.is_ernie = true, .experts = 2);
            start_case(text("%s times %g", *glob, *factor));
            add_random(source, "model.layers.0.self_attn.k_proj.bias", BF16, SHAPE(64));
            scale_weights(source, *glob, *factor);
            write_inputs(source);
            expect_sound_output("smooth", "bf16");
            expect_sound_output("best", "fp16");
        }
}

/* With 2 and 5 threads each worker takes whole experts; with 1 and 9 they all share each one. */
Test(mixtures, workers_that_take_whole_experts_give_the_same_bytes)
{
    static const char *const counts[] = { "1", "2", "5", "9" };
    const char *folder = NULL;

    write_model(MIXTURE(.experts = 16), "src");
    write_ids(16, 150);
    EACH (count, counts) {
        expect_success(REQUANT(SMOOTH("--method", "best", "--threads", *count)));
        folder = folder ? folder : fingerprint("out");
        expect_fingerprint("out", folder);
        remove_tree("out");
    }
}

/* Its NaN reaches the sums of the later experts, which may be running beside it. */
Test(mixtures, the_first_damaged_expert_is_named_for_any_threads)
{
    static const char *const counts[] = { "1", "2", "5" };
    struct model *source = MIXTURE(.experts = 16);

    scale_weights(source, "experts.3.up_proj", NAN);
    write_inputs(source);
    EACH (count, counts)
        EXPECT_REFUSAL(REQUANT(SMOOTH("--threads", *count)), "NaN", "experts.3.down_proj");
}

static bool is_mtp_smoothed(struct model *source)
{
    const char *norm = "layers.2.post_attention_layernorm";
    struct tensor *before = weight_of(source, norm);

    return memcmp(before->data, weight_of(read_output("out"), norm)->data, tensor_bytes(before));
}

Test(mixtures, a_run_that_began_without_calibrating_the_prediction_layer_ends_so)
{
    static const char path[] = "out/.requant/run.json";
    struct model *source = write_inputs(MIXTURE(.predicts = true));

    expect_success(REQUANT(SMOOTH()));
    cr_assert(is_mtp_smoothed(source));

    remove_tree("out");
    cr_assert(REQUANT(SMOOTH(), .fault = "rename:3:kill")->was_struck);
    json_object *identity = read_json(path);
    json_object_object_del(json_at(identity, "/options"), "prediction layer");
    write_text(path, json_object_to_json_string(identity));
    expect_success(REQUANT(SMOOTH()));
    cr_assert(!is_mtp_smoothed(source));
    cr_assert_eq(count_at(json_result(REQUANT(SMOOTH("--json"))), "/pending_bytes"), 0);
}
