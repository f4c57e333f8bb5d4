/* Parts of a model that no rule covers. */
#include "tests/support/ascend.h"

SUITE(unrecognised);

#define LAYER "model.layers.0"

static void expect_all_counted(json_object *result)
{
    size_t all = 0, floats = 0;

    json_object_object_foreach (json_at(result, "/parameters_by_scheme"), scheme, count) {
        (void)scheme;
        all += json_object_get_uint64(count);
    }
    json_object_object_foreach (json_at(result, "/float_parameters"), kind, part) {
        (void)kind;
        floats += json_object_get_uint64(part);
    }
    cr_assert_eq(all, count_at(result, "/parameters"));
    cr_assert_eq(floats, count_at(result, "/parameters_by_scheme/float"));
}

Test(unrecognised, stacks_of_experts_are_refused_or_skipped_under_the_name_that_vllm_tests)
{
    static const struct {
        const char *tensor, *skip, *experts;
    } cases[] = {
        { LAYER ".moe.up_proj.weight", "*moe.up_proj", LAYER ".moe.experts" },
        { LAYER ".block_sparse_moe.input_linear.weight", "*block_sparse_moe.input_linear",
          LAYER ".block_sparse_moe.experts" },
        { LAYER ".ffn.experts.w1", "*experts.w1", LAYER ".ffn.experts" },
    };

    EACH (item, cases) {
        start_case(item->tensor);
        struct model *source = of_family(LLAMA(0), "other");
        struct tensor *stack = add_random(source, item->tensor, BF16, SHAPE(32, 64, 64));
        write_model(source, "src");
        EXPECT_EARLY_REFUSAL(QUANTIZE(), "stacks of experts", text("--skip '%s'", item->skip));

        json_object *result = json_result(REQUANT(QUANTIZE("--skip", item->skip, "--json")));
        struct model *output = read_output("out");
        expect_all_counted(result);
        cr_assert_eq(count_at(result, "/float_parameters/stacks of experts"), 32UL * 64 * 64);
        expect_cast(stack, get_tensor(output, item->tensor), BF16);
        cr_assert(is_ignored(output, text("%s.0.gate_proj", item->experts)));
        cr_assert(!is_ignored(output, DOWN_PROJ));
        EXPECT_SOUND(VERIFY("out"));

        set_config(output, "/quantization_config/ignore", "['lm_head']");
        write_model(output, "bad");
        EXPECT_PROBLEM(VERIFY("bad"), item->tensor, "zeros");
    }
}

Test(unrecognised, the_summary_accounts_for_norms_and_biases)
{
    write_model(as_qwen2(LLAMA(0)), "src");
    json_object *result = json_result(REQUANT(QUANTIZE("--json")));

    expect_all_counted(result);
    /* Five norms of 64, and in each of two layers biases of 64, 32 and 32. */
    cr_assert_eq(count_at(result, "/float_parameters/norms, biases and other tensors"),
                 5 * 64 + 2 * 128);
    expect_text(expect_success(REQUANT(QUANTIZE()))->out, "norms, biases and other tensors: 11");
}

static struct model *with_gate_beside_attention(const char *model_type)
{
    struct model *source = of_family(LLAMA(0), model_type);

    add_random(source, LAYER ".self_attn.b_proj.weight", BF16, SHAPE(4, 64));
    write_model(source, "src");
    return source;
}

Test(unrecognised, a_matrix_keeps_those_beside_it_float)
{
    struct model *source = with_gate_beside_attention("other");

    EXPECT_REMARK(REQUANT(QUANTIZE()), "may fuse", Q_PROJ);
    expect_quantized(source, "out", "w8a8", BF16, "*@(mlp|layers.1).*_proj");
    expect_success(REQUANT(QUANTIZE("--layer", "*.[qkvo]_proj=w8a8", "--force")));
    EXPECT_DOUBT(VERIFY("out"), "beside an unrecognised", Q_PROJ);
}

/* Most of the parameters have names that no rule covers. */
static struct model *with_plain_mlp(const char *attention_linear)
{
    struct model *source = of_family(new_model(NULL), "other");

    add_random(source, Q_PROJ ".weight", BF16, SHAPE(64, 64));
    add_random(source, text(LAYER ".%s.weight", attention_linear), BF16, SHAPE(64, 64));
    add_random(source, LAYER ".mlp.widen.weight", BF16, SHAPE(256, 64));
    write_model(source, "src");
    return source;
}

Test(unrecognised, an_output_projection_keeps_nothing_beside_it_float)
{
    for (const char *const *name = LIST("cross_attn.dense", "cross_attn.out_proj"); *name; name++) {
        start_case(*name);
        struct model *source = with_plain_mlp(*name);
        const char *skip = text("*%s", *name);
        EXPECT_EARLY_REFUSAL(QUANTIZE(), "--skip '*mlp.widen'", text("--skip '%s'", skip));
        struct run *run = expect_success(REQUANT(QUANTIZE("--skip", "*mlp.widen", "--skip", skip)));
        expect_no_text(run->err, "fuse");
        expect_quantized(source, "out", "w8a8", BF16, "*.q_proj");
        EXPECT_SOUND(VERIFY("out"));
    }
}

Test(unrecognised, the_linears_of_phi_opt_and_gpt_j_need_no_flags)
{
    struct model *source = of_family(new_model(NULL), "other");

    for (const char *const *name = LIST("self_attn.dense", "self_attn.out_proj", "attn.out_proj",
                                        "mlp.fc1", "fc2", "mlp.fc_in", "mlp.fc_out");
         *name; name++)
        add_random(source, text(LAYER ".%s.weight", *name), BF16, SHAPE(16, 64));
    write_model(source, "src");
    expect_no_text(expect_success(REQUANT(QUANTIZE()))->err, "warning");
    expect_quantized(source, "out", "w8a8", BF16, "*");
}

Test(unrecognised, skipping_is_not_advised_if_it_would_leave_nothing_to_quantize)
{
    with_plain_mlp("self_attn.b_proj");
    expect_no_text(EXPECT_REFUSAL(REQUANT(QUANTIZE()), "must stay float")->err, "--skip");
}

Test(unrecognised, only_vllm_loads_the_stacks_of_llama4)
{
    struct model *source = of_family(LLAMA(0), "llama4_text");

    write_model(source, "src");
    expect_no_text(expect_success(REQUANT(QUANTIZE("--dry-run")))->err, "only with vLLM");
    add_random(source, LAYER ".feed_forward.experts.gate_up_proj", BF16, SHAPE(4, 64, 96));
    add_random(source, LAYER ".feed_forward.experts.down_proj", BF16, SHAPE(4, 48, 64));
    write_model(source, "src");
    EXPECT_REMARK(REQUANT(QUANTIZE("--skip", "*.experts.*")), "only with vLLM", "transformers");
}

Test(unrecognised, verify_knows_the_fused_groups_of_a_family)
{
    with_gate_beside_attention("other");
    expect_success(REQUANT(QUANTIZE("--layer", "*.[qkvo]_proj=w8a8")));
    write_model(of_family(read_output("out"), "glm5_next"), "bad");
    EXPECT_PROBLEM(VERIFY("bad"), "b_proj", "fused_qkvbfg_a_proj");
}

Test(unrecognised, a_second_stack_of_layers_is_named)
{
    struct model *source = of_family(LLAMA(0), "other");

    add_random(source, "eyes.blocks.0.attn.q_proj.weight", BF16, SHAPE(16, 16));
    write_model(source, "src");
    EXPECT_REMARK(REQUANT(QUANTIZE("--dry-run")), "text model: eyes.blocks;");
    expect_no_text(expect_success(REQUANT(QUANTIZE("--skip", "eyes.blocks.*")))->err, "text model");
}

Test(unrecognised, a_tied_head_is_copied_for_ascend_under_any_prefix)
{
    static const char *const cases[][2] = {
        { "model.language_model", "lm_head.weight" },
        { "language_model.model", "language_model.lm_head.weight" },
    };

    EACH (item, cases) {
        start_case((*item)[0]);
        struct model *source = of_family(new_model(NULL), "other");
        struct tensor *embedding =
            add_random(source, text("%s.embed_tokens.weight", (*item)[0]), BF16, SHAPE(50, 64));
        add_random(source, text("%s.layers.0.mlp.up_proj.weight", (*item)[0]), BF16, SHAPE(8, 64));
        set_config(source, "/text_config", "{'tie_word_embeddings': true}");
        json_object_object_del(source->config, "tie_word_embeddings");
        write_model(source, "src");
        expect_success(REQUANT(QUANTIZE("--engine", "vllm-ascend")));
        expect_cast(embedding, get_tensor(read_ascend("out"), (*item)[1]), BF16);
    }
}

Test(unrecognised, an_embedding_model_is_described_under_vllms_names_too)
{
    struct model *source = LLAMA(.is_tied = true);

    EACH_TENSOR (tensor, source)
        tensor->name += sizeof "model." - 1;
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE("--engine", "vllm-ascend")));
    cr_assert_str_eq(string_at(read_json("out/" DESCRIPTION), "/" Q_PROJ ".weight"),
                     "W8A8_DYNAMIC");
    EXPECT_SOUND(VERIFY("out", "--engine", "vllm-ascend"));
}

static const char *unchecked_by(const char *const *words)
{
    return json_object_to_json_string(json_at(json_result(REQUANT(words)), "/unchecked"));
}

Test(unrecognised, verify_says_what_it_could_not_check)
{
    static const char *const phrases[] = { "this family", "no manifest", "tokenizer", "--engine" };

    write_model(of_family(LLAMA(0), "other"), "other");
    EACH (phrase, phrases)
        expect_text(unchecked_by(VERIFY("other")), *phrase);
    expect_text(expect_success(REQUANT(LIST("verify", "other")))->out, "not checked: ");

    write_model(LLAMA(0), "src");
    write_letter_tokenizer();
    expect_success(REQUANT(QUANTIZE()));
    cr_assert_str_eq(unchecked_by(VERIFY("out", "--device", "A100")), "[ ]");
}

Test(unrecognised, verify_reads_the_files_that_a_server_reads)
{
    write_model(LLAMA(0), "src");
    write_letter_tokenizer();
    resize_file("src/tokenizer.json", 40);
    write_text("src/tokenizer.model", "version https://git-lfs.github.com/spec/v1\n");
    write_text("src/generation_config.json", "{\"top_k\": ");
    EXPECT_PROBLEM(VERIFY("src"), "tokenizer.json", "LFS", "generation_config.json");
}
