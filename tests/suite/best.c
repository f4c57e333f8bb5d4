/* Running --method best. tests/interop checks its numbers against transformers. */
#include <math.h>

#include "tests/support/batch.h"
#include "tests/support/mixture.h"

SUITE(best);

/* These models have no outliers, so there is not much to gain: 0.3 to 0.75 of the KL is left. */
static void expect_better_than_rounding(void)
{
    expect_success(REQUANT(LIST("quantize", "src", "rounded", "--method", "rtn")));
    json_object *result = json_result(REQUANT(EVAL("out", "rounded", "--json")));
    double best = number_at(result, "/models/1/kl"), rounded = number_at(result, "/models/2/kl");

    cr_assert_lt(best, 0.9 * rounded, "%sKL %g, and %g rounded", current_case(), best, rounded);
}

static void expect_same_bytes_for_any_threads(const struct model *source)
{
    write_model(source, "src");
    const char *wanted = clean_fingerprint(BEST("--scheme", "w8a8-static", "--threads", "1"));
    expect_success(REQUANT(BEST("--scheme", "w8a8-static", "--threads", "3")));
    expect_fingerprint("out", wanted);
}

Test(best, the_same_bytes_for_any_threads)
{
    write_ids(16, 150); /* two batches */
    expect_same_bytes_for_any_threads(LLAMA(.layers = 1, .hidden = 160, .intermediate = 800));
    start_case("experts");
    write_ids(3, 60);
    expect_same_bytes_for_any_threads(MIXTURE(.width = 150));
}

Test(best, each_scheme_and_format_passes_verify)
{
    static const char *const cases[][2] = {
        { "w8a8", "ascend" },
        { "w8a8-static", "ascend-legacy" },
        { "w8a16", "compressed-tensors" },
        { "w8a8-static", "compressed-tensors" },

    };

    write_inputs(MIXTURE(0));
    EACH (item, cases) {
        json_object *result = json_result(
            REQUANT(BEST("--scheme", (*item)[0], "--format", (*item)[1], "--json", "--force")));
        cr_assert_str_eq(string_at(result, "/method"), "best");
        expect_success(REQUANT(VERIFY("out")));
    }
}

Test(best, a_tied_head_is_untied_at_a_stated_cost)
{
    write_inputs(LLAMA(.is_tied = true, .vocabulary = 80)); /* 80 x 64 x 2 bytes */
    json_object *plan = json_result(EXPECT_REMARK(REQUANT(BEST("--dry-run", "--json")), "unties"));
    json_object *result = json_result(EXPECT_REMARK(REQUANT(BEST("--json")), "unties", "10.0 KiB"));
    struct model *output = read_output("out");

    cr_assert_eq(count_at(plan, "/tensors"), count_at(result, "/tensors"));
    cr_assert_eq(tensor_bytes(get_tensor(output, "lm_head.weight")), 10 * KIB);
    cr_assert_str_eq(string_at(output->config, "/tie_word_embeddings"), "false");
    cr_assert(is_ignored(output, "lm_head"));
}

static void expect_unrotated_stream(struct model *source, const char *obstacle)
{
    write_inputs(source);
    EXPECT_REMARK(REQUANT(BEST()), "not rotated", obstacle);
    expect_cast(weight_of(source, "embed_tokens"), weight_of(read_output("out"), "embed_tokens"),
                BF16);
    expect_better_than_rounding();
}

Test(best, an_unknown_prediction_layer_or_a_biased_norm_keeps_the_stream_as_it_is)
{
    static const char *const biases[] = { "model.layers.1.input_layernorm.bias",
                                          "model.norm.bias" };

    struct model *predicting = MIXTURE(.predicts = true);

    add_random(predicting, "model.layers.2.novel_norm.weight", BF16, SHAPE(64));
    expect_unrotated_stream(predicting, "model.layers.2.");
    EACH (bias, biases) {
        struct model *source = LLAMA(0);
        start_case(*bias);
        add_random(source, *bias, BF16, SHAPE(64));
        expect_unrotated_stream(source, *bias);
    }
}

Test(best, statistics_are_neither_taken_nor_given)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(CALIBRATE()));
    EXPECT_EARLY_REFUSAL(FROM_STATS("--method", "best"), "--stats", "--calib");

    expect_success(REQUANT(BEST()));
    move_file(OWN_STATS, STATS);
    remove_tree("out");
    EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS);
}

Test(best, a_model_that_cannot_be_run_is_refused)
{
    struct model *source = LLAMA(0);

    set_config(source, "/model_type", "'gemma'");
    write_inputs(source);
    EXPECT_EARLY_REFUSAL(LIST("quantize", "src", "out", "--method", "best"), "gemma");
}

Test(best, a_damaged_weight_is_refused)
{
    static const char *const modules[] = { "embed_tokens", "layers.1.mlp.down_proj" };

    EACH (module, modules) {
        struct model *source = LLAMA(0);
        start_case(*module);
        set_value(weight_of(source, *module), 70, NAN);
        write_inputs(source);
        EXPECT_REFUSAL(REQUANT(BEST()), "NaN");
        expect_unfinished("out");
        cr_assert(!exists(WORK));
    }
}

/* The Hessian of down_proj takes 16 MiB. */
Test(best, the_least_cap_holds_and_changes_nothing)
{

    skip_if_sanitized();
    write_inputs(LLAMA(.layers = 1, .hidden = 256, .intermediate = 2048));
    size_t least = least_mib(BEST("--max-memory", "1M"));
    cr_assert(!exists("out"));

    struct run *run = expect_success(REQUANT(
        BEST("--threads", "8", "--max-memory", text("%zuM", least)), .measures_memory = true));
    cr_assert(run->peak_memory > 16 * MIB && run->peak_memory <= least * MIB,
              "%zu bytes under %zu MiB", run->peak_memory, least);
    const char *capped = fingerprint("out");
    remove_tree("out");
    expect_success(REQUANT(BEST()));
    expect_fingerprint("out", capped);
}

static size_t folder_bytes(const char *folder)
{
    size_t bytes = 0;

    for (const char **name = list_files(folder); *name; name++)
        bytes += file_size(text("%s/%s", folder, *name));
    return bytes;
}

Test(best, the_work_file_counts_as_space_and_is_removed)
{
    static const char *const layers[] = { "*.down_proj=w8a8", "*.mlp.*=fp8" };

    write_inputs(LLAMA(.layers = 1, .hidden = 256, .intermediate = 512));
    EACH (layer, layers) {
        const char *const *words = BEST("--layer", *layer);
        interrupt_once_there_is(OWN_STATS, words);
        size_t work = file_size(WORK);
        expect_success(REQUANT(words));
        cr_assert(!exists(WORK));
        size_t peak = folder_bytes("out") + work;

        remove_tree("out");
        EXPECT_FAILURE(REQUANT(words, .variable = text("FAKE_FREE_BYTES=%zu", peak - 1)), "free");
        cr_assert(!exists("out"));
        expect_success(REQUANT(words, .variable = text("FAKE_FREE_BYTES=%zu", peak * 3 / 2)));
    }
}

Test(best, a_finished_folder_is_left_alone)
{
    write_inputs(LLAMA(.is_tied = true));
    expect_success(REQUANT(BEST()));
    const char *wanted = fingerprint("out");

    struct run *run = expect_success(REQUANT(BEST(), .fault = "pwrite:0:EIO"));
    cr_assert(!run->was_struck);
    expect_text(run->out, "Already finished");
    expect_fingerprint("out", wanted);
    EXPECT_REFUSAL(REQUANT(SMOOTH()), "method", "--force");
}

/* The source's weights must never stand in for it. */
Test(best, a_lost_or_damaged_work_file_comes_with_a_remedy)
{
    write_inputs(LLAMA(.is_sharded = true));
    expect_success(REQUANT(BEST()));
    const char *wanted = fingerprint("out");

    interrupt_once_there_is("out/.requant/00001.receipt", BEST("--threads", "1"));
    resize_file(WORK, file_size(WORK) - 100);
    EXPECT_REFUSAL(REQUANT(BEST()), "best.work", "delete " OWN_STATS);
    remove_tree(WORK);
    EXPECT_REFUSAL(REQUANT(BEST()), "work file", "delete " OWN_STATS);
    remove_tree(OWN_STATS);
    expect_success(REQUANT(BEST()));
    expect_fingerprint("out", wanted);
}

Test(best, force_takes_nothing_from_a_stopped_run_of_another_scheme)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(BEST("--scheme", "w8a8-static")));
    const char *wanted = fingerprint("out");

    interrupt_once_there_is(OWN_STATS, BEST("--scheme", "w8a16"));
    expect_success(REQUANT(BEST("--scheme", "w8a8-static", "--force")));
    expect_fingerprint("out", wanted);
}

/* The first Hessian has rank one. */
Test(best, one_repeated_token_is_text_enough)
{
    const char *ids = "7";

    write_model(LLAMA(0), "src");
    for (int i = 1; i < 200; i++)
        ids = text("%s,7", ids);
    write_text(IDS, text("{\"input_ids\":[%s]}\n", ids));
    expect_no_text(expect_success(REQUANT(BEST()))->err, "only rounded");
    expect_success(REQUANT(VERIFY("out")));
    expect_better_than_rounding();
}
