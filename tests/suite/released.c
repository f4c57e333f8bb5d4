/* What a release wrote and printed must keep working. tests/release/record.py makes the archive. */
#include <stdlib.h>
#include <string.h>

#include "tests/support/ascend.h"
#include "tests/support/golden.h"

SUITE(released);

/* Unpacks the archive here, and returns one of its groups: results by command line. */
static json_object *unpack(const char *group)
{
    // NOLINTNEXTLINE(cert-env33-c): the command is a constant
    require(system("tar -xzpf '" RELEASE_PATH "' --no-same-owner") == 0, RELEASE_PATH);
    json_object *results = json_object_object_get(read_json("index.json"), group);
    cr_assert_gt(json_object_object_length(results), 0);
    return results;
}

static const char **words_of(const char *line)
{
    const char **words = zeroed(24 * sizeof *words);
    char *rest = text("%s --json", line);

    name_case(line);
    for (size_t i = 0; rest; i++)
        words[i] = strsep(&rest, " ");
    return words;
}

static const char *output_of(const char *line)
{
    return words_of(line)[2];
}

/* The name, size and checksums of each file. */
static json_object *files_of(const char *folder)
{
    return json_at(read_json(text("%s/" MANIFEST_NAME, folder)), "/files");
}

// NOLINTNEXTLINE(misc-no-recursion): results are three levels deep
static void expect_keys(json_object *found, json_object *wanted, const char *path)
{
    cr_assert_eq(json_object_is_type(found, json_type_object),
                 json_object_is_type(wanted, json_type_object), "%s%s", current_case(), path);
    if (json_object_is_type(wanted, json_type_array) && json_object_array_length(wanted))
        expect_keys(json_object_array_get_idx(found, 0), json_object_array_get_idx(wanted, 0),
                    path);
    if (!json_object_is_type(wanted, json_type_object))
        return;
    json_object_object_foreach (wanted, key, value) {
        json_object *member;
        cr_assert(json_object_object_get_ex(found, key, &member), "%sno key %s/%s", current_case(),
                  path, key);
        expect_keys(member, value, text("%s/%s", path, key));
    }
}

Test(released, converting_and_rounding_keep_their_bytes)
{
    json_object_object_foreach (unpack("exact"), line, result) {
        const char **words = words_of(line), *released = words[2];
        words[2] = text("new-%s", released);
        expect_keys(json_result(REQUANT(words)), result, "");
        cr_assert(json_object_equal(files_of(words[2]), files_of(released)), "%s", line);
    }
}

static void expect_finished(const char *line)
{
    const char *folder = output_of(line), *before = fingerprint(folder);
    json_object *result = json_result(REQUANT(words_of(line)));

    cr_assert_eq(count_at(result, "/pending_bytes"), 0, "%s", line);
    cr_assert(json_object_get_boolean(json_at(result, "/published")), "%s", line);
    cr_assert_str_eq(string_at(result, "/method"),
                     string_at(read_json(text("%s/" MANIFEST_NAME, folder)), "/options/method"),
                     "%s", line);
    expect_fingerprint(folder, before);
    cr_assert_gt(
        count_at(expect_verdict(REQUANT(VERIFY(folder)), true, LIST(NULL)), "/checked_bytes"), 0);
}

Test(released, finished_folders_are_done_and_verify)
{
    for (const char *const *group = LIST("exact", "calibrated"); *group; group++) {
        start_case(*group);
        json_object_object_foreach (unpack(*group), line, result) {
            (void)result;
            expect_finished(line);
        }
    }
}

Test(released, folders_open_as_sources)
{
    unpack("exact");
    expect_success(REQUANT(LIST("convert", "compressed", "unpacked", "--dtype", "fp16")));
    cr_assert(json_object_equal(files_of("unpacked"), files_of("fp16")));

    json_object *result = json_result(REQUANT(words_of(
        "eval --text ids.jsonl dense w8a8 w8a16 ascend legacy static-from-stats smooth best")));
    for (size_t i = 1; i < 8; i++)
        cr_assert_lt(number_at(result, text("/models/%zu/kl", i)), 1e-4, "model %zu", i);
}

Test(released, finished_statistics_are_done)
{
    json_object_object_foreach (unpack("statistics"), line, result) {
        struct bytes before = read_file(output_of(line));
        expect_keys(json_result(REQUANT(words_of(line))), result, "");
        cr_assert(same_bytes(read_file(output_of(line)), before), "%s", line);
    }
}

Test(released, results_keep_their_keys)
{
    json_object_object_foreach (unpack("reports"), line, result)
        expect_keys(json_result(REQUANT(words_of(line))), result, "");
}

Test(released, commands_keep_their_flags)
{
    json_object_object_foreach (unpack("help"), command, help) {
        const char *now = expect_success(REQUANT(LIST(command, "--help")))->out;
        for (const char *at = json_object_get_string(help); (at = strstr(at, "\n  --")); at++)
            expect_text(now, text("%.*s ", (int)(3 + strcspn(at + 3, " ")), at));
    }
}

/* Calibrated bytes depend on the CPU, so a continued run is judged by its accuracy. */
Test(released, killed_runs_are_continued_or_refused)
{
    json_object_object_foreach (unpack("killed"), line, result) {
        const char **words = words_of(line), *folder = words[2];
        struct run *run = REQUANT(words);
        (void)result;
        if (run->status == 2) {
            expect_text(run->err, "another version of requant");
            expect_unfinished(folder);
            run = REQUANT(words_of(text("%s --force", line)));
        }
        expect_success(run);
        if (matches("*.stats", folder)) {
            expect_success(REQUANT(LIST("quantize", "dense", "out", "--stats", folder)));
            folder = "out";
        }
        EXPECT_SOUND(VERIFY(folder));
        result = json_result(REQUANT(words_of(text("eval --text ids.jsonl dense %s", folder))));
        cr_assert_lt(number_at(result, "/models/1/kl"), 1e-4, "%s", line);
    }
    cr_assert(json_object_equal(files_of("killed-rtn"), files_of("w8a8")));
}

#define BY_DEFAULT(...) ((const char *const[16]){ "quantize", "src", "out", "--json", __VA_ARGS__ })

/* A family that 0.3.0 could not calibrate, so that its default method was rtn. */
static void write_qwen2_moe(void)
{
    struct model *source = as_qwen2(LLAMA(.is_sharded = true));

    set_config(source, "/model_type", "'qwen2_moe'");
    set_config(source, "/num_experts", "2");
    set_config(source, "/num_experts_per_tok", "1");
    set_config(source, "/moe_intermediate_size", "16");
    set_config(source, "/shared_expert_intermediate_size", "16");
    set_config(source, "/mlp_only_layers", "[0, 1]");
    write_model(source, "src");
    write_letter_tokenizer();
    write_ids(2, 16);
}

static void expect_method(const char *const *words, const char *method)
{
    cr_assert_str_eq(string_at(json_result(REQUANT(words)), "/method"), method, "%s",
                     current_case());
}

/* Without statistics, the run folder of 0.3.0 differs only in its version, and in
 * following no vendor's recipe. */
static void backdate_run(void)
{
    struct model run = { .config = read_json("out/.requant/run.json") };

    set_config(&run, "/format_version", "1");
    json_object_object_del(json_at(run.config, "/options"), "recipe");
    write_text("out/.requant/run.json", json_object_to_json_string(run.config));
}

Test(released, a_run_begun_with_the_old_default_method_keeps_it)
{
    write_qwen2_moe();
    expect_method(BY_DEFAULT("--dry-run"), "smooth");
    expect_success(REQUANT(QUANTIZE()));
    json_object *wanted = files_of("out");
    backdate_run();
    expect_method(BY_DEFAULT(), "rtn");
    expect_method(BY_DEFAULT("--dry-run", "--force"), "smooth");
    expect_method(BY_DEFAULT("--samples", "4"), "rtn");
    EXPECT_REFUSAL(REQUANT(SMOOTH()), "differs", "method");

    remove_tree("out");
    cr_assert(REQUANT(QUANTIZE("--threads", "1"), .fault = "rename:3:kill")->was_struck);
    backdate_run();
    expect_method(BY_DEFAULT(), "rtn");
    cr_assert(json_object_equal(files_of("out"), wanted));
    expect_method(BY_DEFAULT(), "rtn");
}

Test(released, parts_take_the_old_default_method_and_a_plain_run_finishes_them)
{
    write_qwen2_moe();
    expect_method(BY_DEFAULT("--part", "1/2"), "rtn");
    expect_method(BY_DEFAULT(), "rtn");
    EXPECT_SOUND(VERIFY("out"));
    EXPECT_REFUSAL(REQUANT(SMOOTH("--part", "1/2")), "cannot be split");
}

Test(released, mixtral_keeps_its_defaults_for_mindie)
{
    struct model *source = LLAMA(0);

    set_config(source, "/model_type", "'mixtral'");
    set_config(source, "/num_local_experts", "2");
    set_config(source, "/num_experts_per_tok", "1");
    EACH_TENSOR (tensor, source)
        if (matches("*.mlp.*", tensor->name))
            drop_tensor(source, tensor->name);
    for (int layer = 0; layer < 2; layer++) {
        const char *moe = text("model.layers.%d.block_sparse_moe", layer);
        add_random(source, text("%s.gate.weight", moe), BF16, SHAPE(2, 64));
        for (int i = 0; i < 2; i++) {
            add_random(source, text("%s.experts.%d.w1.weight", moe, i), BF16, SHAPE(96, 64));
            add_random(source, text("%s.experts.%d.w2.weight", moe, i), BF16, SHAPE(64, 96));
            add_random(source, text("%s.experts.%d.w3.weight", moe, i), BF16, SHAPE(96, 64));
        }
    }
    write_model(source, "src");
    write_letter_tokenizer();
    expect_method(BY_DEFAULT("--device", "310P", "--dry-run"), "smooth");

    expect_success(REQUANT(QUANTIZE("--device", "910B", "--dtype", "bf16")));
    backdate_run();
    expect_method(BY_DEFAULT("--device", "910B"), "rtn");
}

/* One of each family that 0.3.0 could round but not run. */
Test(released, newer_families_continue_a_run_that_was_begun_with_rounding)
{
    static const char *const records[] = {
        "deepseek-v3.2", "gemma3-text",  "gemma4",    "glm-4.7-flash", "glm-5",
        "gpt-oss",       "granite",      "kimi-k2.5", "minimax-m2",    "qwen3-next",
        "qwen3-vl",      "qwen3-vl-moe", "qwen3.5",   "qwen3.5-moe",   "smolvlm",
    };

    EACH (record, records) {
        start_case(*record);
        write_model(model_of_record(read_record(*record)), "src");
        write_letter_tokenizer();
        expect_method(BY_DEFAULT("--dry-run"), "smooth");

        cr_assert(REQUANT(QUANTIZE("--threads", "1"), .fault = "rename:2:kill")->was_struck);
        backdate_run();
        expect_method(BY_DEFAULT("--threads", "1"), "rtn");
        /* Some vendor leaves each of these float. */
        EACH_TENSOR (tensor, read_output("out"))
            if (matches("*model.layers.0.*_attn.o*_proj.weight", tensor->name))
                cr_assert_eq(tensor->dtype, I8, "%s%s", current_case(), tensor->name);
    }
}

/* The format implies MindIE, which wants single experts, but lacks this family. */
Test(released, skipped_experts_keep_their_stacks_in_an_ascend_folder)
{
    write_model(model_of_record(read_record("granite")), "src");
    expect_success(REQUANT(QUANTIZE("--format", "ascend", "--skip", "*put_linear")));

    expect_text(read_file("out/quant_model_description.json").data, "moe.input_linear.weight");
}

Test(released, the_default_scheme_is_one_that_the_format_has)
{
    write_model(model_of_record(read_record("qwen3-vl-moe")), "src");

    json_object *result = json_result(REQUANT(QUANTIZE("--device", "310P", "--json")));

    cr_expect(json_object_object_get(json_object_object_get(result, "layers"), "w8a8"));
}
