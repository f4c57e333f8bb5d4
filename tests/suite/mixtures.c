/* Calibrating mixtures of experts. tests/interop checks their numbers against transformers. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/calibration.h"

SUITE(mixtures);

enum { VOCABULARY = 50, HEADS = 2, RANK = 24, PLAIN = 16, ROTARY = 8, VALUE = 12 };

struct mixture {
    bool is_ernie, predicts;       /* DeepSeek, with no prediction layer */
    size_t experts, hidden, width; /* 4, 64 and 32 */
};

static void add_matrix(struct model *model, const char *parent, const char *name, size_t rows,
                       size_t cols)
{
    add_random(model, text("%s.%s.weight", parent, name), BF16, SHAPE(rows, cols));
}

static void add_norm(struct model *model, const char *parent, const char *name, size_t width)
{
    struct tensor *norm = add_random(model, text("%s.%s.weight", parent, name), BF16, SHAPE(width));

    for (size_t i = 0; i < width; i++)
        set_value(norm, i, 1 + value_at(norm, i));
}

static void add_mlp(struct model *model, const struct mixture *sizes, const char *mlp)
{
    add_matrix(model, mlp, "gate_proj", sizes->width, sizes->hidden);
    add_matrix(model, mlp, "up_proj", sizes->width, sizes->hidden);
    add_matrix(model, mlp, "down_proj", sizes->hidden, sizes->width);
}

static void add_latent_attention(struct model *model, size_t hidden, const char *name)
{
    size_t heads = HEADS;

    add_matrix(model, name, "q_a_proj", RANK, hidden);
    add_norm(model, name, "q_a_layernorm", RANK);
    add_matrix(model, name, "q_b_proj", heads * (PLAIN + ROTARY), RANK);
    add_matrix(model, name, "kv_a_proj_with_mqa", RANK + ROTARY, hidden);
    add_norm(model, name, "kv_a_layernorm", RANK);
    add_matrix(model, name, "kv_b_proj", heads * (PLAIN + VALUE), RANK);
    add_matrix(model, name, "o_proj", hidden, heads * VALUE);
}

static void add_experts(struct model *model, const struct mixture *sizes, const char *mlp)
{
    const char *owner = sizes->is_ernie ? "moe_statics" : "gate";

    add_matrix(model, mlp, "gate", sizes->experts, sizes->hidden);
    add_random(model, text("%s.%s.e_score_correction_bias", mlp, owner), F32,
               sizes->is_ernie ? SHAPE(1, sizes->experts) : SHAPE(sizes->experts));
    add_mlp(model, sizes, text("%s.shared_experts", mlp));
    for (size_t i = 0; i < sizes->experts; i++)
        add_mlp(model, sizes, text("%s.experts.%zu", mlp, i));
}

static void add_layer(struct model *model, const struct mixture *sizes, const char *layer,
                      bool is_sparse)
{
    add_norm(model, layer, "input_layernorm", sizes->hidden);
    add_norm(model, layer, "post_attention_layernorm", sizes->hidden);
    if (sizes->is_ernie)
        for (const char *part = "qkvo"; *part; part++)
            add_matrix(model, layer, text("self_attn.%c_proj", *part), sizes->hidden,
                       sizes->hidden);
    else
        add_latent_attention(model, sizes->hidden, text("%s.self_attn", layer));
    (is_sparse ? add_experts : add_mlp)(model, sizes, text("%s.mlp", layer));
}

static const char *predictor_of(bool is_ernie)
{
    return is_ernie ? "model.mtp_block.0" : "model.layers.2";
}

static void add_predictor(struct model *model, const struct mixture *sizes)
{
    const char *layer = predictor_of(sizes->is_ernie);
    size_t hidden = sizes->hidden;

    add_layer(model, sizes, layer, !sizes->is_ernie);
    if (sizes->is_ernie) {
        add_norm(model, "model", "mtp_emb_norm.0", hidden);
        add_matrix(model, "model", "mtp_linear_proj.0", hidden, 2 * hidden);
        return;
    }
    add_norm(model, layer, "enorm", hidden);
    add_matrix(model, layer, "eh_proj", hidden, 2 * hidden);
    add_matrix(model, layer, "embed_tokens", VOCABULARY, hidden);
    add_matrix(model, layer, "shared_head.head", VOCABULARY, hidden);
}

static json_object *config_of(const struct mixture *sizes)
{
    const char *family =
        sizes->is_ernie
            ? text("'model_type': 'ernie4_5_moe', 'moe_num_experts': %zu, 'moe_k': 2, "
                   "'moe_num_shared_experts': 1, 'moe_layer_start_index': 1",
                   sizes->experts)
            : text("'model_type': 'deepseek_v3', 'n_routed_experts': %zu, 'n_shared_experts': 1, "
                   "'num_experts_per_tok': 2, 'first_k_dense_replace': 1, 'q_lora_rank': %d, "
                   "'kv_lora_rank': %d, 'qk_nope_head_dim': %d, 'qk_rope_head_dim': %d, "
                   "'v_head_dim': %d",
                   sizes->experts, RANK, RANK, PLAIN, ROTARY, VALUE);

    return parse_json(text("{%s, 'torch_dtype': 'bfloat16', 'num_hidden_layers': 2, "
                           "'hidden_size': %zu, 'intermediate_size': %zu, 'vocab_size': %d, "
                           "'moe_intermediate_size': %zu, 'num_attention_heads': %d, "
                           "'tie_word_embeddings': false}",
                           family, sizes->hidden, sizes->width, VOCABULARY, sizes->width, HEADS));
}

/* A dense layer, then one of experts. */
static struct model *make_mixture(struct mixture sizes)
{
    struct model *model = new_model(NULL);

    sizes.experts = sizes.experts ? sizes.experts : 4;
    sizes.hidden = sizes.hidden ? sizes.hidden : 64;
    sizes.width = sizes.width ? sizes.width : 32;
    model->config = config_of(&sizes);
    add_matrix(model, "model", "embed_tokens", VOCABULARY, sizes.hidden);
    add_layer(model, &sizes, "model.layers.0", false);
    add_layer(model, &sizes, "model.layers.1", true);
    if (sizes.predicts)
        add_predictor(model, &sizes);
    add_norm(model, "model", "norm", sizes.hidden);
    add_random(model, "lm_head.weight", BF16, SHAPE(VOCABULARY, sizes.hidden));
    return model;
}

#define MIXTURE(...) make_mixture((struct mixture){ __VA_ARGS__ })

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

Test(mixtures, the_least_cap_holds_and_spilling_changes_nothing)
{
    static const char flag[] = "--max-memory ";

    write_model(MIXTURE(.hidden = 256), "src");
    write_ids(32, 128); /* 4 MiB of hidden states, and as much of the experts' inputs */
    const char *advice = EXPECT_REFUSAL(REQUANT(CALIBRATE("--max-memory", "1M")), flag)->err;
    size_t least = strtoul(strstr(advice, flag) + strlen(flag), NULL, 10);
    struct run *run =
        REQUANT(CALIBRATE("--max-memory", text("%zuM", least)), .measures_memory = true);
    EXPECT_REMARK(run, "spill");
    cr_assert(IS_SANITIZED || run->peak_memory <= least * MIB, "%zu bytes", run->peak_memory);

    struct bytes spilled = read_file(STATS);
    remove_tree(STATS);
    expect_no_text(expect_success(REQUANT(CALIBRATE()))->err, "spill");
    cr_assert(same_bytes(read_file(STATS), spilled));
}

static size_t peak_with_experts(size_t experts)
{
    start_case(text("%zu experts", experts));
    write_inputs(MIXTURE(.experts = experts, .hidden = 256, .width = 256));
    struct run *run = REQUANT(CALIBRATE("--threads", "1", "--json"), .measures_memory = true);
    cr_assert_leq(run->peak_memory, count_at(json_result(run), "/memory_bytes"));
    return run->peak_memory;
}

/* The smaller model is already larger than what is mapped at once. */
Test(mixtures, memory_is_flat_in_the_number_of_experts)
{
    skip_if_sanitized();
    size_t few = peak_with_experts(12), many = peak_with_experts(48); /* 4.5 and 18 MiB */
    cr_assert(few > MIB && many <= few + 2 * MIB, "%zu and %zu bytes", few, many);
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

Test(mixtures, compressed_tensors_has_a_dynamic_prediction_layer)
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
        cr_assert_str_eq(stored_scheme(output, text("%s.self_attn.o_proj", layer)), "w8a8");
        expect_cast(weight_of(source, joiner), weight_of(output, joiner), BF16);
        cr_assert(is_ignored(output, text("model.%s", joiner)));
        expect_success(REQUANT(LIST("verify", "out", "--engine", "vllm")));
    }
}

static const struct ascend_case {
    const char *flag, *value, *scheme;
    const char *description, *attention_key;
    const char *attention, *predictor; /* the types of o_proj */
} ascend_cases[] = {
    { "--format", "ascend", "w8a8", "", "w8a8_dynamic", "W8A8_DYNAMIC", "W8A8_DYNAMIC" },
    { "--format", "ascend-legacy", "w8a8", "_w8a8_dynamic", "w8a8_dynamic", "W8A8_DYNAMIC",
      "W8A8_DYNAMIC" },
    { "--format", "ascend", "w8a8-static", "", "w8a8", "W8A8", "FLOAT" },
    { "--format", "ascend-legacy", "w8a8-static", "_w8a8_dynamic", "w8a8", "W8A8", "FLOAT" },
    { "--engine", "mindie", "w8a8-static", "", "w8a8", "W8A8", "FLOAT" },
};

static void check_ascend_case(const struct ascend_case *item, bool is_ernie)
{
    const char *layer = predictor_of(is_ernie);
    struct model *source = write_inputs(MIXTURE(.is_ernie = is_ernie, .predicts = true));

    expect_success(REQUANT(SMOOTH(item->flag, item->value, "--scheme", item->scheme)));
    json_object *config = read_json("out/config.json");
    json_object *types = read_json(text("out/quant_model_description%s.json", item->description));
    cr_assert_str_eq(string_at(config, "/quantize"), "w8a8_dynamic");
    cr_assert_str_eq(string_at(config, is_ernie ? "/attn_quantize" : "/mla_quantize"),
                     item->attention_key, "%s", current_case());
    cr_assert_str_eq(string_at(config, "/mtp_quantize"),
                     is_ernie || matches("FLOAT", item->predictor) ? "" : "w8a8_dynamic");
    EACH_TENSOR (tensor, source) {
        const char *name = tensor->name, *wanted = "W8A8_DYNAMIC";
        if (!matches("*.@([qkvo]|q_[ab]|kv_a|gate|up|down)_proj*.weight", name))
            wanted = "FLOAT";
        else if (matches(text("%s.*", layer), name))
            wanted = item->predictor;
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

Test(mixtures, only_mindie_needs_a_float_prediction_layer)
{
    write_inputs(MIXTURE(.predicts = true));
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
