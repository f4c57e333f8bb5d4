/* Models that cannot be run: `quantize` rounds them and says why, unless it was asked for more. */
#include <math.h>
#include <string.h>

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

    set_config(source, "/model_type", "'olmo2'");
    write_inputs(source);
    write_letter_tokenizer();
    expect_refused_by_all("olmo2");
    expect_fallback(source, "olmo2");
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
        { "/rope_scaling", "{'rope_type': 'proportional'}", "proportional" },
        { "/rope_scaling",
          "{'type': 'longrope', 'factor': 2, 'short_factor': [1], 'long_factor': [2]}",
          "short_factor" },
        { "/rope_scaling", "{'type': 'yarn', 'factor': 2, 'beta_fast': '32'}", "beta_fast" },
        { "/tie_word_embeddings", "'false'", "tie_word_embeddings" },
        { "/is_causal", "false", "is_causal" },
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
    expect_no_text(expect_success(REQUANT(LIST("convert", shard, "one")))->out, "vllm serve");

    set_config(source, "/num_hidden_layers", "3");
    write_model(source, "src");
    EXPECT_REMARK(REQUANT(CONVERT("--quiet", "--force")), "warning", "layers.2.input_layernorm");
    EXPECT_REMARK(REQUANT(LIST("quantize", "src", "rounded", "--quiet")), "no server will load");
}

static void expect_verify_to_find(const struct model *source, const char *phrase)
{
    write_model(source, "src");
    struct run *run = REQUANT(LIST("verify", "src"));
    cr_assert_eq(run->status, 1, "%s%s", current_case(), run->out);
    expect_text(text("%s%s", run->out, run->err), phrase);
    expect_no_text(text("%s%s", run->out, run->err), "download");
}

Test(runnable, tensors_are_checked_even_if_the_model_cannot_be_run)
{
    static const char *const settings[][2] = {
        { "/hidden_act", "'gelu'" },
        { "/rope_scaling", "{'type': 'proportional'}" },
        { "/is_causal", "false" },
    };

    EACH (setting, settings) {
        struct model *source = LLAMA(0);
        start_case((*setting)[0]);
        set_config(source, (*setting)[0], (*setting)[1]);
        write_model(source, "src");
        expect_success(REQUANT(LIST("verify", "src")));
        weight_of(source, "layers.1.mlp.up_proj")->name = "other";
        expect_verify_to_find(source, "layers.1.mlp.up_proj.weight is missing");
    }
}

Test(runnable, verify_reports_a_config_that_is_wrong)
{
    static const char *const cases[][3] = {
        { "/hidden_size", "'64'", "hidden_size" },
        { "/intermediate_size", "97", "gate_proj" },
        { "/num_key_value_heads", "3", "num_key_value_heads" },
        { "/rope_theta", "'1e6'", "rope_theta" },
        { "/sliding_window", "'4096'", "sliding_window" },
        { "/num_hidden_layers", "1", "num_hidden_layers is 1" },
        { "/architectures", "['MistralForSequenceClassification']", "score.weight is missing" },
    };

    EACH (each, cases) {
        struct model *source = LLAMA(0);
        start_case((*each)[0]);
        set_config(source, "/model_type", "'mistral'");
        set_config(source, (*each)[0], (*each)[1]);
        expect_verify_to_find(source, (*each)[2]);
    }
}

Test(runnable, a_layer_after_the_last_must_be_declared)
{
    struct model *source = LLAMA(.layers = 3);

    set_config(source, "/num_nextn_predict_layers", "1");
    set_config(source, "/num_hidden_layers", "2");
    write_model(source, "src");
    expect_success(REQUANT(LIST("verify", "src")));
    set_config(source, "/num_hidden_layers", "1");
    expect_verify_to_find(source, "model.layers.2.");
    write_ids(3, 40);
    EXPECT_REMARK(REQUANT(CALIBRATE()), "warning", "num_hidden_layers is 1");
}

static double perplexity_with(const char *layer_types, const char *window)
{
    struct model *source = LLAMA(0);

    set_config(source, "/model_type", "'mistral'");
    set_config(source, "/layer_types", layer_types);
    set_config(source, "/sliding_window", window);
    write_inputs(source);
    return number_at(json_result(REQUANT(EVAL("--json"))), "/models/0/perplexity");
}

Test(runnable, mistral_slides_only_where_layer_types_says)
{
    double unlimited = perplexity_with("null", "null");

    cr_assert_neq(perplexity_with("null", "4"), unlimited);
    cr_assert_eq(perplexity_with("['full_attention', 'full_attention']", "4"), unlimited);
}

#define ONES "[1, 1, 1, 1, 1, 1, 1, 1]"
#define FOURS "[4, 4, 4, 4, 4, 4, 4, 4]"
#define LONGROPE(length)                                                             \
    "{'type': 'longrope', 'factor': 1, 'original_max_position_embeddings': " #length \
    ", 'short_factor': " ONES ", 'long_factor': " FOURS "}"

static double perplexity_with_rope(const char *scaling)
{
    struct model *source = LLAMA(0);

    set_config(source, "/rope_scaling", scaling);
    write_inputs(source);
    return number_at(json_result(REQUANT(EVAL("--json"))), "/models/0/perplexity");
}

/* Equal factors are linear scaling. The samples have 40 tokens. */
Test(runnable, longrope_takes_its_long_factors_only_past_the_original_length)
{
    double plain = perplexity_with_rope("null");
    double linear = perplexity_with_rope("{'type': 'linear', 'factor': 4}");

    cr_assert_neq(plain, linear);
    cr_assert_eq(perplexity_with_rope(LONGROPE(40)), plain);
    cr_assert_eq(perplexity_with_rope(LONGROPE(39)), linear);
}

/* As Qwen3-Embedding is released: its class is still that of the causal model. */
static struct model *embedding_model(bool is_tied)
{
    struct model *source = LLAMA(.is_tied = true);

    EACH_TENSOR (tensor, source)
        tensor->name += strlen("model.");
    set_config(source, "/tie_word_embeddings", is_tied ? "true" : "false");
    return source;
}

static struct model *classifier(bool is_tied)
{
    struct model *source = LLAMA(.is_tied = true);

    add_random(source, "score.weight", BF16, SHAPE(3, 64));
    set_config(source, "/architectures", "['LlamaForSequenceClassification']");
    set_config(source, "/tie_word_embeddings", is_tied ? "true" : "false");
    return source;
}

static void expect_ends_are_kept(struct model *source, const char *method)
{
    write_inputs(source);
    expect_success(REQUANT(SMOOTH("--method", method, "--force")));
    struct model *output = read_output("out");
    EACH_TENSOR (tensor, source)
        if (!matches("*layers.*", tensor->name))
            expect_cast(tensor, get_tensor(output, tensor->name), BF16);
    cr_assert(!find_tensor(output, "lm_head.weight"));
    expect_success(REQUANT(LIST("verify", "out")));
}

Test(runnable, models_without_a_head_are_calibrated_and_keep_their_outputs)
{
    struct model *sources[] = { embedding_model(false), embedding_model(true), classifier(false),
                                classifier(true) };

    EACH (source, sources) {
        start_case(text("model %td", source - sources));
        expect_ends_are_kept(*source, "smooth");
        expect_ends_are_kept(*source, "best");
        EXPECT_REFUSAL(REQUANT(EVAL("out", "--max-kl", "1")), "embedding model or a classifier",
                       "leave out --max-kl");
        json_object *result = json_result(REQUANT(EVAL("out", "--json")));
        cr_assert_str_eq(string_at(result, "/models/1/verdict"), "excellent");
        get_tensor(*source, source < sources + 2 ? "norm.weight" : "model.norm.weight")->name =
            "other";
        expect_verify_to_find(*source, "norm.weight is missing");
    }
}

Test(runnable, a_causal_model_that_sentence_transformers_pools_is_not_rotated)
{
    write_text("src/modules.json", "[]");
    expect_ends_are_kept(LLAMA(.is_tied = true), "best");
}
