/* The statistics file: what it serves, what it refuses, and where it may be written. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/calibration.h"
#include "tests/support/mixture.h"

SUITE(statistics);

static struct model *calibrated(struct model *source)
{
    write_inputs(source);
    expect_success(REQUANT(CALIBRATE()));
    return source;
}

/* Without the manifest, which records how the output was made. */
static const char *model_files(void)
{
    remove_tree("out/" MANIFEST_NAME);
    return fingerprint("out");
}

Test(statistics, one_file_gives_the_bytes_of_one_step_for_every_scheme_and_dtype)
{
    static const char *const schemes[] = { "w8a8", "w8a8-static", "w8a16", "fp8" };
    static const char *const dtypes[] = { "bf16", "fp16" };

    calibrated(LLAMA(.layers = 1, .is_sharded = true));
    EACH (scheme, schemes)
        EACH (dtype, dtypes) {
            expect_success(REQUANT(SMOOTH("--scheme", *scheme, "--dtype", *dtype, "--force")));
            const char *wanted = model_files();
            struct run *run =
                REQUANT(FROM_STATS("--scheme", *scheme, "--dtype", *dtype, "--force"));
            expect_no_text(expect_success(run)->err, "calibrating");
            cr_assert_str_eq(stored_scheme(read_output("out"), "layers.0.mlp.up_proj"), *scheme);
            cr_assert_str_eq(model_files(), wanted);
        }
}

Test(statistics, a_copied_or_resharded_model_still_matches)
{
    calibrated(LLAMA(0));
    move_file("src", "first");
    write_model(LLAMA(.is_sharded = true), "src");
    set_modified("src/config.json", 1000);
    expect_success(REQUANT(FROM_STATS()));

    expect_success(REQUANT(LIST("convert", "first", "cut", "--max-shard-size", "20K")));
    expect_success(REQUANT(LIST("quantize", "cut", "next", "--stats", STATS)));
}

Test(statistics, another_model_is_refused)
{
    static const char *const changes[][2] = {
        { "/rope_theta", "500000" },
        { "/rms_norm_eps", "0.01" },
        { "/model_type", "'mistral'" },
        { "/rope_scaling", "{'type': 'linear', 'factor': 2}" },
    };
    struct model *source = calibrated(LLAMA(0));

    multiply_weight(source, "layers.1.mlp.up_proj", 1.01); /* a fine-tune */
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS, "another model");
    write_model(LLAMA(.layers = 3), "src");
    EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS, "another model");
    EACH (change, changes) {
        source = LLAMA(0);
        set_config(source, (*change)[0], (*change)[1]);
        write_model(source, "src");
        EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS, "another model");
    }
}

static void expect_setting_matters(struct model *source, const char *key, const char *value)
{
    start_case(key);
    calibrated(source);
    expect_success(REQUANT(FROM_STATS("--dry-run")));
    set_config(source, key, value);
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS, "another model");
}

Test(statistics, every_setting_of_the_forward_pass_is_part_of_the_model)
{
    struct model *dense = LLAMA(0), *mixture = MIXTURE(0),
                 *blocks = LLAMA(.is_fp8 = true, .intermediate = 160);

    set_config(dense, "/model_type", "'qwen2'");
    set_config(dense, "/use_sliding_window", "true");
    set_config(dense, "/layer_types", "['sliding_attention', 'full_attention']");
    set_config(dense, "/rope_scaling", "{'type': 'yarn', 'factor': 2}");
    expect_setting_matters(dense, "/layer_types", "['full_attention', 'sliding_attention']");
    expect_setting_matters(dense, "/rope_scaling/truncate", "false");
    expect_setting_matters(dense, "/tie_word_embeddings", "true");
    expect_setting_matters(mixture, "/n_group", "2");
    expect_setting_matters(mixture, "/rope_interleave", "false");
    expect_setting_matters(MIXTURE(.is_ernie = true), "/moe_norm_min", "0.5");
    expect_setting_matters(blocks, "/quantization_config/weight_block_size", "[100, 100]");
}

/* Writes the file with its first `old` replaced by as many other bytes. */
static void write_edited(struct bytes file, const char *old, const char *replacement)
{
    char *copy = memcpy(zeroed(file.size), file.data, file.size);
    char *found = memmem(copy, file.size, old, strlen(old));

    cr_assert(found, "no %s in the header", old);
    memcpy(found, replacement, strlen(old));
    write_file(STATS, copy, file.size);
}

Test(statistics, a_damaged_or_newer_file_is_refused)
{
    static const double bad_divisors[] = { NAN, INFINITY, 0, -1 };

    calibrated(LLAMA(0));
    struct bytes file = read_file(STATS);
    write_edited(file, "statistics\":\"2\"", "statistics\":\"3\"");
    EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS, "version 3", "upgrade");
    write_edited(file, "statistics\":\"2\"", "statistics\":\"1\"");
    EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS);
    write_edited(file, "o_proj.divisors", "o_proj.divisorz");
    EXPECT_EARLY_REFUSAL(FROM_STATS(), "header is damaged", "calibrate again");
    write_file(STATS, file.data, file.size - 4);
    EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS, "requant calibrate");

    char *data = file.data + 8 + load_code(I64, file.data, 0);
    EACH (divisor, bad_divisors) {
        store_code(F32, data, 30, encode(F32, *divisor));
        write_file(STATS, file.data, file.size);
        EXPECT_EARLY_REFUSAL(FROM_STATS(), "q_proj.divisors", "damaged");
    }
}

static void write_flipped(struct bytes file, size_t at)
{
    char *copy = memcpy(zeroed(file.size), file.data, file.size);

    name_case(text("byte %zu", at));
    copy[at] = (char)(copy[at] ^ 1 << at % 8);
    write_file(STATS, copy, file.size);
}

Test(statistics, a_flipped_bit_anywhere_is_refused)
{
    calibrated(LLAMA(.layers = 1, .hidden = 8, .intermediate = 8));
    struct bytes file = read_file(STATS);

    for (size_t at = 0; at < file.size; at += 7) {
        write_flipped(file, at);
        EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS, "calibrate");
    }
}

Test(statistics, calibrating_again_mends_a_damaged_file)
{
    calibrated(LLAMA(.layers = 1));
    struct bytes file = read_file(STATS);
    /* The length, a brace, the version's key, a tensor's entry, a divisor and a checksum. */
    size_t offsets[] = { 1, 8, 45, 300, file.size / 2, file.size - 1 };

    EACH (offset, offsets) {
        write_flipped(file, *offset);
        expect_text(expect_success(REQUANT(CALIBRATE()))->out, "Wrote");
        cr_assert(same_bytes(read_file(STATS), file), "%s", current_case());
    }
    resize_file(STATS, 200);
    expect_success(REQUANT(CALIBRATE()));
    cr_assert(same_bytes(read_file(STATS), file));

    write_file(STATS, file.data + 8, 200); /* a text that quotes a header */
    EXPECT_REFUSAL(REQUANT(CALIBRATE()), "not a statistics file");
}

Test(statistics, other_files_are_not_taken_for_it)
{
    write_inputs(LLAMA(0));
    EXPECT_EARLY_REFUSAL(FROM_STATS(), STATS);
    EXPECT_EARLY_REFUSAL(LIST("quantize", "src", "out", "--stats", "src"), "not a statistics file");
    EXPECT_EARLY_REFUSAL(LIST("quantize", "src", "out", "--stats", "src/model.safetensors"),
                         "not a statistics file");
    EXPECT_EARLY_REFUSAL(FROM_STATS("--calib", IDS), "--stats", "--calib");
}

Test(statistics, calibrating_again_is_skipped_only_for_the_same_model_and_text)
{
    calibrated(LLAMA(0));
    struct bytes first = read_file(STATS);

    expect_text(expect_success(REQUANT(CALIBRATE()))->out, "Already finished");
    expect_text(expect_success(REQUANT(CALIBRATE("--seq-len", "20")))->out, "Wrote");
    cr_assert(!same_bytes(read_file(STATS), first));
    write_model(LLAMA(.seed = 5), "src");
    expect_text(expect_success(REQUANT(CALIBRATE("--seq-len", "20")))->out, "Wrote");
    expect_success(REQUANT(FROM_STATS()));
}

Test(statistics, its_path_never_harms_other_files)
{
    static const char *const cases[][2] = {
        { "src/stats.safetensors", "overlaps the source" },
        { "link/deep/stats.safetensors", "overlaps the source" },
        { "new/../src/stats.safetensors", ".." },
        { "src/model.safetensors", "not a statistics file" },
        { IDS, "not a statistics file" },
        { "src", "folder" },
        { "new/", "folder" },
    };

    write_inputs(LLAMA(0));
    make_link("link", "src");
    const char *source = fingerprint("src");
    struct bytes ids = read_file(IDS);
    EACH (each, cases)
        EXPECT_REFUSAL(REQUANT(LIST("calibrate", "src", (*each)[0], "--calib", IDS)), (*each)[1]);
    expect_fingerprint("src", source);
    cr_assert(same_bytes(read_file(IDS), ids) && !exists("new"));

    expect_success(REQUANT(LIST("calibrate", "src", "new/deep/stats", "--calib", IDS)));
    expect_success(REQUANT(LIST("quantize", "src", "out", "--stats", "new/deep/stats")));
}

Test(statistics, force_does_not_delete_the_statistics_that_it_was_given)
{
    calibrated(LLAMA(0));
    move_file(STATS, "out/" STATS);
    struct run *run = REQUANT(LIST("quantize", "src", "out", "--stats", "out/" STATS, "--force"));
    EXPECT_REFUSAL(run, "out/" STATS, "move");
    cr_assert(exists("out/" STATS));
}

Test(statistics, version_1_serves_with_a_note_and_only_for_its_model)
{
    // NOLINTNEXTLINE(cert-env33-c): the command is a constant
    require(system("tar -xzf '" RELEASE_PATH "' --no-same-owner") == 0, RELEASE_PATH);
    EXPECT_REMARK(REQUANT(LIST("quantize", "dense", "out", "--stats", "dense.stats")),
                  "dense.stats", "no checksum");
    EXPECT_REFUSAL(REQUANT(LIST("quantize", "dense", "other", "--stats", "moe.stats")),
                   "another model");
}
