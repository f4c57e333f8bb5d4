/* The forward pass of each family, beside what transformers gave for the same weights and tokens.
 * tests/golden/record.py made the records, and describes them. */
#include <math.h>
#include <stdlib.h>

#include "tests/support/golden.h"

SUITE(golden);

/* In nats. Each sample is compared apart, so that errors cannot cancel by chance in all of them. */
#define TOLERANCE 2e-5

static void draw_sample(struct model *model, size_t length)
{
    json_object *nested = json_object_object_get(model->config, "text_config");
    size_t vocabulary = count_at(nested ? nested : model->config, "/vocab_size");
    const char *ids = "";

    for (size_t i = 0; i < length; i++)
        ids = text("%s,%zu", ids, random_below(&model->seed, vocabulary));
    write_text(IDS, text("{\"input_ids\":[%s]}\n", ids + 1));
}

/* The greatest difference between a sample's loss and the record's. */
static double distance_from(json_object *record)
{
    struct model *model = model_of_record(record);
    json_object *losses = json_at(record, "/losses");
    double distance = 0;

    write_model(model, "src");
    json_object_object_foreach (losses, length, wanted) {
        draw_sample(model, strtoul(length, NULL, 10));
        json_object *result = json_result(REQUANT(EVAL("--json", "--threads", "1")));
        double loss = log(number_at(result, "/models/0/perplexity"));
        distance = fmax(distance, fabs(loss - json_object_get_double(wanted)));
    }
    return distance;
}

Test(golden, every_family_predicts_as_transformers_does)
{
    size_t count = 0;

    for (const char **file = list_files(GOLDEN_PATH); *file; file++) {
        if (!matches("*.json", *file))
            continue;
        start_case(*file);
        double distance = distance_from(read_json(text(GOLDEN_PATH "/%s", *file)));
        cr_expect_lt(distance, TOLERANCE, "%sa loss is off by %g", current_case(), distance);
        count++;
    }
    cr_assert_gt(count, 0);
}

/* Each stands for a setting that the forward pass misreads or ignores. */
Test(golden, a_slightly_different_model_is_told_apart)
{
    static const struct {
        const char *record, *setting, *value;
    } changes[] = {
        { "qwen2", "/rope_theta", "1.01e6" },
        { "llama", "/rms_norm_eps", "0.0101" },
        { "llama3-rope", "/rope_scaling/high_freq_factor", "5.9" },
        { "qwen3-yarn-unrounded", "/rope_scaling/truncate", "true" },
        { "llama-longrope", "/rope_scaling/original_max_position_embeddings", "128" },
        { "mistral", "/sliding_window", "34" },
        { "mistral-wide-window", "/sliding_window", "131" },
        { "qwen2-late-window", "/max_window_layers", "0" },
        { "deepseek-r1", "/rope_interleave", "false" },
        { "deepseek-r1", "/topk_group", "3" },
        { "deepseek-v2", "/topk_method", "'greedy'" },
        { "kimi-k2", "/routed_scaling_factor", "2.8" },
        { "qwen3-moe", "/norm_topk_prob", "false" },
        { "ernie-interval", "/moe_norm_min", "1e-12" },
        { "glm-air", "/partial_rotary_factor", "1" },
        { "mixtral-window", "/sliding_window", "34" },
        { "qwen2-moe", "/norm_topk_prob", "true" },
    };

    EACH (change, changes) {
        start_case(text("%s %s", change->record, change->setting));
        json_object *record = read_record(change->record);
        struct model changed = { .config = json_at(record, "/config") };
        set_config(&changed, change->setting, change->value);
        double distance = distance_from(record);
        cr_expect_gt(distance, 10 * TOLERANCE, "%soff by only %g", current_case(), distance);
    }
}

Test(golden, the_keys_of_other_families_are_ignored_as_in_transformers)
{
    static const char *const keys[] = { "/first_k_dense_replace", "/routed_scaling_factor",
                                        "/n_shared_experts", "/decoder_sparse_step" };
    json_object *record = read_record("mixtral");
    struct model changed = { .config = json_at(record, "/config") };

    EACH (key, keys)
        set_config(&changed, *key, "2");
    cr_expect_lt(distance_from(record), TOLERANCE);
}
