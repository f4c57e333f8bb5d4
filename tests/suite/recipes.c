/* The defaults follow the vendors' recipes, except in a run that was begun without them. */
#include "tests/support/ascend.h"
#include "tests/support/golden.h"

SUITE(recipes);

#define QWEN "model.language_model.layers."
#define ASCEND "--engine", "vllm-ascend"
#define TAKE_LINEAR_ATTENTION "--layer", "*.linear_attn.*=w8a8"
#define RUN "out/.requant/run.json"

static void write_release(const char *name)
{
    write_inputs(model_of_record(read_record(name)));
}

static void expect_type(const char *module, const char *type)
{
    cr_assert_str_eq(string_at(read_json("out/" DESCRIPTION), text("/%s.weight", module)), type,
                     "%s", module);
}

static json_object *output_files(void)
{
    return json_at(read_json("out/" MANIFEST_NAME), "/files");
}

Test(recipes, the_format_chooses_the_vendor_and_layer_overrides_it)
{
    write_release("qwen3.5");
    struct run *run = EXPECT_REMARK(REQUANT(QUANTIZE(ASCEND)), "--layer '*.linear_attn.*=w8a8'");
    expect_text(run->out, "the vendor's recipe leaves float: 9,");
    expect_type(QWEN "0.linear_attn.out_proj", "FLOAT");
    expect_type(QWEN "3.self_attn.o_proj", "W8A8_DYNAMIC");

    expect_success(REQUANT(QUANTIZE(ASCEND, TAKE_LINEAR_ATTENTION, "--force")));
    expect_type(QWEN "0.linear_attn.out_proj", "W8A8_DYNAMIC");
    expect_type(QWEN "0.linear_attn.in_proj_a", "FLOAT");

    /* Four MLPs, one attention and three of Gated DeltaNet. */
    json_object *result = json_result(REQUANT(QUANTIZE("--force", "--json")));
    cr_assert_eq(count_at(result, "/layers/w8a8"), 4 * 3 + 4 + 3 * 3);
}

Test(recipes, a_repack_follows_its_source)
{
    write_release("qwen3.5");
    expect_success(REQUANT(LIST("quantize", "src", "int8", "--method", "rtn")));
    expect_no_text(expect_success(REQUANT(LIST("quantize", "int8", "out", ASCEND)))->err, "recipe");
    expect_type(QWEN "0.linear_attn.out_proj", "W8A8_DYNAMIC");
}

Test(recipes, attention_is_static_where_the_vendors_is)
{
    write_release("glm-5");
    EXPECT_REMARK(REQUANT(SMOOTH("--device", "910B")), "w8a8-static, as the vendor's recipe");
    expect_type("model.layers.1.self_attn.q_b_proj", "W8A8");
    expect_type("model.layers.0.mlp.up_proj", "W8A8_DYNAMIC");

    expect_success(REQUANT(SMOOTH("--device", "910B", "--scheme", "w8a8", "--force")));
    expect_type("model.layers.1.self_attn.q_b_proj", "W8A8_DYNAMIC");
    /* The run keeps its scheme. */
    cr_assert_eq(
        count_at(json_result(REQUANT(SMOOTH("--device", "910B", "--json"))), "/pending_bytes"), 0);
}

Test(recipes, fit_counts_what_quantize_writes)
{
    write_release("qwen3.5-moe");
    json_object *fit = json_result(REQUANT(LIST("fit", "src", "--device", "910B", "--json")));
    json_object *written = json_result(REQUANT(QUANTIZE("--device", "910B", "--json")));

    cr_assert_str_eq(string_at(fit, "/options/3/name"), "w8a8");
    cr_assert_eq(count_at(fit, "/options/3/weight_bytes"), count_at(written, "/output_bytes"));
}

/* Release 0.3.0 recorded no recipe, and no --layer was needed to quantize these. */
static void backdate_run(void)
{
    struct model run = { .config = read_json(RUN) };

    set_config(&run, "/format_version", "1");
    json_object_object_del(json_at(run.config, "/options"), "recipe");
    json_object_object_del(json_at(run.config, "/options"), "layer");
    write_text(RUN, json_object_to_json_string(run.config));
}

#define IN_SHARDS(...) \
    LIST("quantize", "src", "out", ASCEND, "--max-shard-size", "200K", __VA_ARGS__)

Test(recipes, a_run_begun_without_the_recipe_goes_on_without_it)
{
    write_release("qwen3.5");
    expect_success(REQUANT(IN_SHARDS("--method", "rtn", TAKE_LINEAR_ATTENTION)));
    json_object *wanted = output_files();
    backdate_run();
    cr_assert_eq(count_at(json_result(REQUANT(IN_SHARDS("--json"))), "/pending_bytes"), 0);

    remove_tree("out");
    expect_success(REQUANT(IN_SHARDS("--part", "1/2", TAKE_LINEAR_ATTENTION)));
    backdate_run();
    EXPECT_REMARK(REQUANT(IN_SHARDS("--part", "2/2")), "not following the vendor's recipe");
    cr_assert(json_object_equal(output_files(), wanted));

    expect_success(REQUANT(IN_SHARDS("--method", "rtn", "--force")));
    expect_type(QWEN "0.linear_attn.out_proj", "FLOAT");
}

Test(recipes, parts_of_a_new_run_follow_the_recipe)
{
    write_release("qwen3.5");
    expect_success(REQUANT(IN_SHARDS("--part", "1/2")));
    expect_success(REQUANT(IN_SHARDS("--part", "2/2")));
    expect_type(QWEN "0.linear_attn.out_proj", "FLOAT");
    cr_assert_eq(count_at(json_result(REQUANT(IN_SHARDS("--json"))), "/pending_bytes"), 0);
}

Test(recipes, mindie_takes_v32_only_as_its_recipe_has_it)
{
    write_release("deepseek-v3.2");
    EXPECT_EARLY_REFUSAL(CONVERT("--engine", "mindie"), "only with static W8A8");
    EXPECT_EARLY_REFUSAL(SMOOTH("--engine", "mindie", "--layer", "*.wq_b=w8a8-static"),
                         "indexer.wq_b");
    expect_text(expect_success(REQUANT(SMOOTH("--device", "910B")))->out, "MindIE: set");
    expect_type("model.layers.0.self_attn.q_b_proj", "W8A8");
    expect_type("model.layers.0.self_attn.indexer.wq_b", "FLOAT");
}

Test(recipes, a_quantized_qwen3_vl_goes_to_vllm_ascend)
{
    write_release("qwen3-vl");
    EXPECT_EARLY_REFUSAL(SMOOTH("--engine", "mindie"), "static vision tower");
    expect_text(EXPECT_REMARK(REQUANT(SMOOTH("--device", "910B")), "static vision tower")->out,
                "vllm serve");
    expect_type(QWEN "0.mlp.up_proj", "W8A8");
    expect_type(QWEN "0.mlp.down_proj", "FLOAT");
}

Test(recipes, devices_that_lack_a_familys_kernels_are_named)
{
    write_release("gpt-oss");
    EXPECT_EARLY_REFUSAL(CONVERT("--device", "310P"), "without sinks");
    start_case("glm-5");
    write_release("glm-5");
    EXPECT_REMARK(REQUANT(QUANTIZE("--device", "A100")), "Hopper or Blackwell");
}
