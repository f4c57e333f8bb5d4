/* Which layers are quantized, and how the rest are told to a loader. expect_quantized() tests
 * `ignore` against the name of every layer. */
#include "tests/support/expect.h"

SUITE(layers);

static struct model *with_layers(struct model *model, const char *const *modules)
{
    for (; *modules; modules++)
        add_random(model, text("%s.weight", *modules), BF16, SHAPE(6, 16));
    return model;
}

static struct model *check_skip(const struct model *source, const char *pattern, const char *rest)
{
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE("--skip", pattern, "--force")));
    return expect_quantized(source, "out", "w8a8", BF16, rest);
}

Test(layers, those_that_servers_need_in_float_stay_so_without_a_warning)
{
    struct model *source = with_layers(
        LLAMA(.experts = 2),
        LIST("model.layers.0.self_attn.kv_b_proj", "model.layers.0.self_attn.indexer.wk",
             "model.layers.0.self_attn.indexer.weights_proj", "model.layers.2.eh_proj",
             "model.layers.0.mlp.shared_expert_gate", "model.layers.2.shared_head.head",
             "model.visual.blocks.0.mlp.up_proj", "vision_tower.layers.0.self_attn.q_proj",
             "multi_modal_projector.linear_1"));

    set_config(source, "/model_type", "'other'"); /* no Llama has these */
    write_model(source, "src");
    expect_no_text(expect_success(REQUANT(QUANTIZE()))->err, "warning");
    expect_quantized(source, "out", "w8a8", BF16, "model.layers.*.@([qkvo]|gate|up|down)_proj");
}

Test(layers, projections_of_other_families)
{
    struct model *source = with_layers(
        new_model(NULL),
        LIST("l.0.self_attn.q_a_proj", "l.0.self_attn.q_b_proj", "l.0.self_attn.kv_a_proj_with_mqa",
             "l.0.mlp.shared_experts.up_proj", "l.0.block_sparse_moe.experts.0.w1",
             "l.0.self_attn.qkv_proj", "l.0.mlp.gate_up_proj", "l.0.attn.wq_a"));

    check_quantize(source, "*");
}

Test(layers, an_unknown_matrix_stays_float_and_is_reported)
{
    struct model *source = with_layers(LLAMA(0), LIST("model.layers.0.novel(1)+x"));

    write_model(source, "src");
    EXPECT_REMARK(REQUANT(QUANTIZE("--quiet")), "warning", "model.layers.0.novel(1)+x");
    expect_quantized(source, "out", "w8a8", BF16, PROJECTIONS);
}

Test(layers, biases_and_convolutions_stay_float)
{
    struct model *source = LLAMA(0);

    add_random(source, "model.layers.0.self_attn.q_proj.bias", BF16, SHAPE(64));
    add_random(source, "model.layers.0.linear_attn.conv1d.weight", BF16, SHAPE(8, 1, 4));
    check_quantize(source, PROJECTIONS);
}

Test(layers, a_tied_head_is_ignored_too)
{
    cr_assert(is_ignored(check_quantize(LLAMA(.is_tied = true), PROJECTIONS), "lm_head"));
}

Test(layers, entries_hold_under_a_servers_own_names)
{
    struct model *output = check_quantize(LLAMA(.experts = 2), PROJECTIONS);

    cr_assert(is_ignored(output, "language_model.model.layers.1.mlp.gate"));
    cr_assert(!is_ignored(output, "model.layers.1.mlp.gate_up_proj"));
}

Test(layers, skip_by_glob_and_by_regex)
{
    struct model *source = LLAMA(.layers = 12, .hidden = 8, .is_fp8 = true);

    check_skip(source, "*.down_proj", "*.!(*down)_proj");
    check_skip(source, "model.layers.1.*", "model.layers.@([02-9]|1[01]).*_proj");
    check_skip(source, "re:.*layers\\.(0|1)\\..*", "model.layers.@([2-9]|1[01]).*_proj");
}

Test(layers, skip_may_be_repeated)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE("--skip", "*.mlp.*", "--skip=*.o_proj", "--skip", "lm_head")));
    expect_quantized(source, "out", "w8a8", BF16, "*.[qkv]_proj");
}

Test(layers, skip_widens_to_the_fused_group_and_says_so)
{
    static const struct {
        const char *skipped, *partner, *float_ones;
    } cases[] = {
        { "0.self_attn.k_proj", "0.self_attn.v_proj", "0.self_attn.[qkv]_proj" },
        { "1.mlp.up_proj", "1.mlp.gate_proj", "1.mlp.@(gate|up)_proj" },
        { "0.mla.q_a_proj", "0.mla.kv_a_proj_with_mqa", "0.mla.*" },
    };
    struct model *source = with_layers(
        LLAMA(0), LIST("model.layers.0.mla.q_a_proj", "model.layers.0.mla.kv_a_proj_with_mqa"));

    write_model(source, "src");
    EACH (item, cases) {
        EXPECT_REMARK(REQUANT(QUANTIZE("--force", "--skip", text("*.%s", item->skipped))),
                      "also applies to", item->partner);
        expect_quantized(source, "out", "w8a8", BF16, text("model.layers.!(%s)", item->float_ones));
    }
}

/* Its names end as those of the quantized layers do. */
Test(layers, a_float_mtp_head_has_entries_of_its_own)
{
    struct model *source = with_layers(
        LLAMA(0), LIST("mtp.fc", "mtp.layers.0.self_attn.o_proj", "mtp.layers.0.mlp.down_proj"));

    check_skip(source, "mtp.*", "model.*_proj");
    check_skip(source, "model.layers.0.*", "@(mtp.layers.0|model.layers.1).*_proj");
}

Test(layers, skip_under_a_nested_language_model)
{
    struct model *source =
        with_layers(new_model(NULL), LIST("model.language_model.layers.0.mlp.down_proj",
                                          "model.language_model.layers.1.mlp.down_proj"));
    struct model *output = check_skip(source, "*.0.*", "*.1.*");

    cr_assert(is_ignored(output, "language_model.model.layers.0.mlp.down_proj"));
    cr_assert(!is_ignored(output, "language_model.model.layers.1.mlp.down_proj"));
}

Test(layers, bad_patterns)
{
    write_model(LLAMA(0), "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--skip", "down_proj"), "'down_proj' matches no module");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--skip", "re:model\\.layers"), "matches no module");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--skip", "re:(oops"), "re:(oops", "parenthesis");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--skip", "*"), "every layer is skipped");
}

Test(layers, a_model_with_nothing_to_quantize)
{
    write_model(with_layers(new_model(NULL), LIST("encoder.novel")), "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE(), "no layer", "encoder.novel");
}

Test(layers, a_name_that_the_output_needs)
{
    struct model *source = LLAMA(0);

    add_random(source, "model.layers.0.mlp.up_proj.weight_shape", I64, SHAPE(2));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--scheme", "w8a16"), "up_proj.weight_shape");
}
