/* The forward pass of each family, beside what transformers gave for the same weights and tokens.
 * tests/golden/record.py made the records, and describes them. */
#include <math.h>
#include <stdlib.h>

#include "tests/support/golden.h"

SUITE(golden);

/* In nats. Each sample is compared apart, so that errors cannot cancel by chance in all of them. */
#define TOLERANCE 2e-5
#define CLEAR (10 * TOLERANCE)

static void draw_sample(struct model *model, size_t length)
{
    json_object *nested = json_object_object_get(model->config, "text_config");
    size_t vocabulary = count_at(nested ? nested : model->config, "/vocab_size");
    const char *ids = "";

    for (size_t i = 0; i < length; i++)
        ids = text("%s,%zu", ids, random_below(&model->seed, vocabulary));
    write_text(IDS, text("{\"input_ids\":[%s]}\n", ids + 1));
}

/* The greatest difference between a sample's loss and the record's, or the first above CLEAR. */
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
        if (distance > CLEAR)
            break;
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
        { "granite", "/attention_multiplier", "0.064" },
        { "granite", "/embedding_multiplier", "12.1" },
        { "granite", "/residual_multiplier", "0.222" },
        { "granite", "/logits_scaling", "3.01" },
        { "smolvlm", "/text_config/rope_theta", "101000" },
        { "qwen3.5", "/text_config/rope_parameters/partial_rotary_factor", "0.5" },
        { "qwen3.5", "/text_config/rms_norm_eps", "0.0101" },
        { "qwen3-next", "/norm_topk_prob", "false" },
        { "qwen3-vl", "/text_config/rope_theta", "5.05e6" },
        { "glm-5", "/rope_parameters/rope_theta", "8.08e6" },
        { "deepseek-v3.2", "/topk_group", "3" },
        { "deepseek-v4", "/compress_rope_theta", "10000" },
        { "deepseek-v4", "/rope_theta", "11000" },
        { "deepseek-v4", "/sliding_window", "21" },
        { "deepseek-v4", "/swiglu_limit", "1.55" },
        { "deepseek-v4", "/hc_sinkhorn_iters", "2" },
        { "deepseek-v4", "/hc_eps", "1e-6" },
        { "deepseek-v4", "/scoring_func", "'sigmoid'" },
        { "glm-4.7-flash", "/routed_scaling_factor", "1.82" },
        { "kimi-k2.5", "/text_config/rope_scaling/factor", "63" },
        { "minimax-m2", "/rotary_dim", "18" },
        { "gpt-oss", "/sliding_window", "21" },
        { "gpt-oss", "/layer_types", "['full_attention', 'sliding_attention']" },
        { "gpt-oss-clamped", "/swiglu_limit", "2.02" },
        { "gpt-oss-clamped", "/swiglu_alpha", "1.52" },
        { "gemma3-capped", "/rope_scaling/factor", "8.1" },
        { "gemma3-text", "/query_pre_attn_scalar", "25" },
        { "gemma3-text", "/rope_local_base_freq", "5050" },
        { "gemma3-text", "/sliding_window_pattern", "3" },
        { "gemma3-capped", "/final_logit_softcapping", "3.03" },
        { "gemma4", "/text_config/final_logit_softcapping", "3.03" },
        { "gemma4", "/text_config/rope_parameters/full_attention/partial_rotary_factor", "0.5" },
        { "gemma4", "/text_config/rope_parameters/sliding_attention/rope_theta", "10100" },
        { "gemma4-moe", "/text_config/top_k_experts", "4" },
    };

    EACH (change, changes) {
        start_case(text("%s %s", change->record, change->setting));
        json_object *record = read_record(change->record);
        struct model changed = { .config = json_at(record, "/config") };
        set_config(&changed, change->setting, change->value);
        double distance = distance_from(record);
        cr_expect_gt(distance, CLEAR, "%soff by only %g", current_case(), distance);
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
