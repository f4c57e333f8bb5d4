/* Models that cannot be run: `quantize` rounds them and says why, unless it was asked for more. */
#include <math.h>

#include "tests/support/calibration.h"

SUITE(runnable);

static void expect_refused_by_all(const char *cause)
{
    EXPECT_EARLY_REFUSAL(SMOOTH(), cause, "--method rtn");
    EXPECT_REFUSAL(REQUANT(CALIBRATE()), cause);
    EXPECT_REFUSAL(REQUANT(EVAL()), cause);
    cr_assert(!exists(STATS));
}

static void expect_fallback(const struct model *source, const char *cause)
{
    EXPECT_EARLY_REFUSAL(LIST("quantize", "src", "out", "--method", "smooth"), cause);
    EXPECT_EARLY_REFUSAL(LIST("quantize", "src", "out", "--scheme", "w8a8-static"), cause);
    EXPECT_EARLY_REFUSAL(QUANTIZE("--layer", "*.o_proj=w8a8-static"), cause);

    struct run *run = REQUANT(LIST("quantize", "src", "out", "--json"));
    EXPECT_REMARK(run, "using --method rtn", cause);
    cr_assert_str_eq(string_at(json_result(run), "/method"), "rtn");
    expect_quantized(source, "out", "w8a8", BF16, PROJECTIONS);
}

/* Gemma's norms multiply by 1 + weight, so Llama's folding would be wrong for it. */
Test(runnable, an_unknown_family)
{
    struct model *source = LLAMA(0);

    set_config(source, "/model_type", "'gemma3_text'");
    write_inputs(source);
    write_letter_tokenizer();
    expect_refused_by_all("gemma3_text");
    expect_fallback(source, "gemma3_text");
}

Test(runnable, a_missing_tokenizer)
{
    struct model *source = write_inputs(LLAMA(0));

    EXPECT_REFUSAL(REQUANT(LIST("calibrate", "src", STATS)), "src/tokenizer.json", "input_ids");
    EXPECT_REFUSAL(REQUANT(LIST("eval", "src")), "src/tokenizer.json", "input_ids");
    expect_fallback(source, "src/tokenizer.json");
}

Test(runnable, a_tokenizer_that_is_not_implemented)
{
    struct model *source = write_inputs(LLAMA(0));

    write_text("src/tokenizer.json", requoted("{'model': {'type': 'Unigram', 'vocab': []}}"));
    expect_fallback(source, "Unigram");
}

Test(runnable, bad_config_values_are_named)
{
    static const char *const cases[][3] = {
        { "/hidden_size", "null", "hidden_size" },
        { "/hidden_size", "'64'", "hidden_size" },
        { "/num_hidden_layers", "-1", "num_hidden_layers" },
        { "/num_attention_heads", "0", "num_attention_heads" },
        { "/num_key_value_heads", "3", "num_key_value_heads" },
        { "/vocab_size", "99999999999", "vocab_size" },
        { "/intermediate_size", "97", "gate_proj" },
        { "/head_dim", "15", "head_dim" },
        { "/hidden_act", "'gelu'", "gelu" },
        { "/rms_norm_eps", "-1", "rms_norm_eps" },
        { "/rms_norm_eps", "'1e-5'", "rms_norm_eps" },
        { "/rope_theta", "0", "rope_theta" },
        { "/rope_theta", "'1e6'", "rope_theta" },
        { "/rope_scaling", "{'rope_type': 'longrope'}", "longrope" },
        { "/rope_scaling", "{'type': 'yarn', 'factor': 0}", "factor" },
    };

    EACH (each, cases) {
        struct model *source = LLAMA(0);
        start_case(text("%s %s", (*each)[0], (*each)[1]));
        set_config(source, (*each)[0], (*each)[1]);
        write_inputs(source);
        expect_refused_by_all((*each)[2]);
    }
}

Test(runnable, missing_tensors_are_named)
{
    static const char *const names[] = { "lm_head.weight",
                                         "model.embed_tokens.weight",
                                         "model.norm.weight",
                                         "model.layers.0.self_attn.q_proj.weight",
                                         "model.layers.1.self_attn.v_proj.weight",
                                         "model.layers.1.mlp.down_proj.weight" };

    EACH (name, names) {
        struct model *source = LLAMA(0);
        start_case(*name);
        get_tensor(source, *name)->name = "other";
        write_inputs(source);
        expect_refused_by_all(text("%s is missing", *name));
    }
}

Test(runnable, a_stray_tensor_in_a_layer_is_named)
{
    struct model *source = LLAMA(0);

    add_random(source, "model.layers.0.self_attn.rotary_emb.inv_freq", F32, SHAPE(8));
    write_inputs(source);
    expect_success(REQUANT(EVAL()));
    add_random(source, "model.layers.1.self_attn.q_norm.weight", BF16, SHAPE(16));
    write_inputs(source);
    write_letter_tokenizer();
    expect_refused_by_all("layers.1.self_attn.q_norm.weight");
    expect_fallback(source, "layers.1.self_attn.q_norm.weight");
}

Test(runnable, a_nan_weight_is_traced_to_its_block)
{
    static const char *const cases[][2] = {
        { "layers.0.input_layernorm", "layers.0.self_attn" },
        { "layers.0.self_attn.k_proj", "layers.0.self_attn" },
        { "layers.1.self_attn.o_proj", "layers.1.self_attn" },
        { "layers.1.mlp.gate_proj", "layers.1.mlp" },
        { "layers.1.mlp.down_proj", "layers.1.mlp" },
    };

    EACH (each, cases) {
        struct model *source = LLAMA(0);
        start_case((*each)[0]);
        set_value(weight_of(source, (*each)[0]), 3, NAN);
        write_inputs(source);
        EXPECT_REFUSAL(REQUANT(CALIBRATE()), "NaN", (*each)[1]);
        cr_assert(!exists(STATS) && !exists(STATS ".partial"));
        EXPECT_REFUSAL(REQUANT(SMOOTH()), "NaN", (*each)[1]);
        expect_unfinished("out");
    }
}

Test(runnable, bad_text_is_refused_before_any_output)
{
    write_model(LLAMA(0), "src");
    EXPECT_EARLY_REFUSAL(SMOOTH(), IDS);
    write_text(IDS, "");
    EXPECT_EARLY_REFUSAL(SMOOTH(), IDS, "empty");
    write_text(IDS, "[1,2,3]\n");
    EXPECT_EARLY_REFUSAL(SMOOTH(), IDS, "too short");
    write_text(IDS, "[1,2,3]\n[1,50]\n");
    EXPECT_EARLY_REFUSAL(SMOOTH(), IDS, "line 2", "from 0 to 49");
}

Test(runnable, an_incomplete_source_is_written_with_a_warning)
{
    struct model *source = LLAMA(.is_sharded = true);

    write_model(source, "src");
    cr_assert_str_empty(expect_success(REQUANT(CONVERT("--quiet")))->err);
    const char *shard = text("src/%s", shard_name(source, 0));
    EXPECT_REMARK(REQUANT(LIST("convert", shard, "one", "--quiet")), "one shard of several");

    set_config(source, "/num_hidden_layers", "3");
    write_model(source, "src");
    EXPECT_REMARK(REQUANT(CONVERT("--quiet", "--force")), "warning", "layers.2.input_layernorm");
    EXPECT_REMARK(REQUANT(LIST("quantize", "src", "rounded", "--quiet")), "no server will load");

    set_config(source, "/architectures", "['LlamaForSequenceClassification']");
    write_model(source, "src");
    cr_assert_str_empty(expect_success(REQUANT(CONVERT("--quiet", "--force")))->err);
}
