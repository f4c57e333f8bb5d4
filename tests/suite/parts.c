/* --part. rivals.c has parts that meet, and launchers.c has `auto`. */
#include "tests/support/batch.h"

#define PART(share, ...) CONVERT("--json", "--part", share, __VA_ARGS__)

SUITE(parts);

/* Five shards. */
static struct model *write_source(void)
{
    write_text("src/docs/a.md", "text");
    return write_inputs(LLAMA(.layers = 4, .hidden = 32, .is_sharded = true, .is_fp8 = true));
}

static bool publishes(const char *const *words)
{
    bool says_so = matches("true", string_at(json_result(REQUANT(words)), "/published"));

    cr_assert_eq(says_so, exists("out/config.json"));
    return says_so;
}

static size_t shards_there(void)
{
    return count_lines(fingerprint("out"), "*.safetensors *");
}

Test(parts, in_any_order_the_last_publishes_the_bytes_of_one_process)
{
    static const char *const orders[] = { "123", "132", "213", "231", "312", "321" };
    struct model *source = write_source();
    const char *wanted = clean_fingerprint(CONVERT());

    EACH (order, orders) {
        remove_tree("out");
        for (const char *part = *order; *part; part++) {
            json_object *result = json_result(REQUANT(PART(text("%c/3", *part))));
            cr_assert_eq(count_at(result, "/missing_shards"), 5 - shards_there());
            cr_assert_str_eq(string_at(result, "/published"), part[1] ? "false" : "true");
            cr_assert_eq(exists("out/config.json"), !part[1]);
            expect_only_whole_files(wanted);
        }
        expect_finished(wanted);
    }
    expect_converted(source, "out", BF16);
}

static void run_together(const char *variable, size_t count)
{
    struct run *runs[8];

    for (size_t i = 0; i < count; i++)
        runs[i] =
            start_run((struct launch){ .words = QUANTIZE("--compress", "--format", "ascend",
                                                         "--part", text("%zu/%zu", i + 1, count)),
                                       .variable = variable });
    for (size_t i = 0; i < count; i++)
        expect_success(finish_run(runs[i]));
}

Test(parts, all_at_once)
{
    write_source();
    const char *wanted = clean_fingerprint(QUANTIZE("--compress", "--format", "ascend"));

    for (size_t count = 2; count <= 8; count += 2) {
        run_together(NULL, count);
        expect_finished(wanted);
        remove_tree("out");
    }
}

/* Dealt in turn or in runs, these would give 18 and 6, or 15 and 9. */
Test(parts, shares_are_balanced_by_bytes)
{
    static const size_t units[] = { 8, 1, 6, 2, 4, 3 }, unit = 32 * KIB;
    struct model *source = new_model(NULL);

    EACH (size, units) {
        source->shard = (int)(size - units);
        add_hole(source, text("t%d", source->shard), BF16, SHAPE(*size * unit / 2));
    }
    write_model(source, "src");
    for (size_t count = 2; count <= 3; count++) {
        for (size_t part = 1; part <= count; part++) {
            json_object *result = json_result(REQUANT(PART(text("%zu/%zu", part, count))));
            cr_assert_eq(count_at(result, "/pending_bytes") / unit, 24 / count);
        }
        expect_converted(source, "out", BF16);
        remove_tree("out");
    }
}

Test(parts, more_parts_than_shards)
{
    write_source();
    const char *wanted = clean_fingerprint(CONVERT());

    EXPECT_REMARK(REQUANT(PART("7/7")), "only 5 of the 7", "--max-shard-size");
    cr_assert_eq(shards_there(), 0);
    for (int part = 1; part <= 6; part++)
        cr_assert_eq(publishes(PART(text("%d/7", part))), part >= 5);
    expect_finished(wanted);
}

Test(parts, a_plain_run_or_another_split_finishes_the_rest)
{
    write_source();
    const char *wanted = clean_fingerprint(CONVERT());

    cr_assert(!publishes(PART("2/3")));
    size_t rest = 5 - shards_there();
    expect_success(REQUANT(CONVERT(), .variable = "CHANGE_LOG=changes"));
    cr_assert_eq(count_lines(read_file("changes").data, "rename *.safetensors *"), rest);
    expect_finished(wanted);

    remove_tree("out");
    cr_assert(!publishes(PART("2/3")) && !publishes(PART("1/2")) && publishes(PART("2/2")));
    expect_finished(wanted);
}

/* As when NFS shows the last part an old listing. */
Test(parts, a_plain_run_publishes_what_no_part_did)
{
    write_source();
    const char *wanted = clean_fingerprint(CONVERT());

    cr_assert(!publishes(PART("1/2")));
    move_file("out/.requant/00001.receipt", "hidden");
    cr_assert(!publishes(PART("2/2")));
    move_file("hidden", "out/.requant/00001.receipt");
    EXPECT_PROBLEM(VERIFY("out"), "every part is done", "without --part");

    struct run *run = REQUANT(CONVERT(), .fault = "rename:0:EIO", .file = "*.safetensors");
    cr_assert(!expect_success(run)->was_struck);
    expect_finished(wanted);
    EXPECT_SOUND(VERIFY("out"));
}

Test(parts, the_missing_ones_are_named)
{
    write_source();
    cr_assert(!publishes(PART("2/4")));
    EXPECT_PROBLEM(VERIFY("out"), "Missing parts: 1/4, 3/4, 4/4");
    expect_no_text(REQUANT(VERIFY("out"))->out, "download");
    cr_assert(!publishes(PART("4/4")));
    expect_exit(REQUANT(PART("1/4"), .fault = "rename:1:kill", .file = "*.receipt"), KILLED, NULL);
    EXPECT_PROBLEM(VERIFY("out"), "Missing parts: 1/4, 3/4");
    EXPECT_REFUSAL(REQUANT(LIST("convert", "out", "next")), "Missing parts: 1/4, 3/4");
}

Test(parts, calibrated_ones_take_statistics)
{
    write_source();
    const char *wanted = clean_fingerprint(SMOOTH("--scheme", "w8a8-static"));

    expect_success(REQUANT(CALIBRATE()));
    expect_success(REQUANT(FROM_STATS("--scheme", "w8a8-static", "--part", "2/2")));
    expect_success(REQUANT(LIST("calibrate", "src", "other", "--calib", IDS, "--samples", "1")));
    EXPECT_REFUSAL(REQUANT(LIST("quantize", "src", "out", "--scheme", "w8a8-static", "--stats",
                                "other", "--part", "1/2")),
                   "statistics");
    expect_success(REQUANT(FROM_STATS("--scheme", "w8a8-static", "--part", "1/2")));

    /* The manifest tells the statistics from the text. */
    const char **lines = lines_like(wanted, "!(" MANIFEST_NAME "*)");
    cr_assert_geq(count_lines(wanted, "*"), 8);
    for (; *lines; lines++)
        expect_text(fingerprint("out"), *lines);
}

Test(parts, what_cannot_be_split_says_so)
{
    write_source();
    EXPECT_EARLY_REFUSAL(SMOOTH("--part", "1/2"), "cannot be split", "--stats");
    EXPECT_EARLY_REFUSAL(QUANTIZE("--scheme", "w8a8-static", "--calib", IDS, "--part", "1/2"),
                         "cannot be split");
    EXPECT_EARLY_REFUSAL(SMOOTH("--method", "best", "--part", "1/2"), "best cannot be split");
    EXPECT_EARLY_REFUSAL(CALIBRATE("--part", "1/2"), "--part");
}

Test(parts, force_replaces_another_run_once_and_never_undoes_its_own)
{
    write_source();
    const char *wanted = clean_fingerprint(CONVERT("--dtype", "fp16"));

    expect_success(REQUANT(CONVERT()));
    EXPECT_REFUSAL(REQUANT(PART("1/2", "--dtype", "fp16")), "dtype", "--force");
    cr_assert(!publishes(PART("1/2", "--dtype", "fp16", "--force")));
    expect_only_whole_files(wanted);
    EXPECT_REFUSAL(REQUANT(PART("2/2")), "dtype");
    cr_assert(publishes(PART("2/2", "--dtype", "fp16", "--force")));
    expect_finished(wanted);

    struct run *late = REQUANT(PART("1/2", "--dtype", "fp16", "--force"), .fault = "change:0:EIO");
    cr_assert(!expect_success(late)->was_struck);
}

Test(parts, each_needs_room_for_its_share_alone)
{
    static const char room[] = "FAKE_FREE_BYTES=1000000";

    write_model(LLAMA(.layers = 4, .hidden = 128, .intermediate = 256, .is_sharded = true), "src");
    EXPECT_FAILURE(REQUANT(CONVERT(), .variable = room), "not enough space");
    expect_success(REQUANT(PART("1/2", "--dry-run"), .variable = room));
    cr_assert(!exists("out"));
    expect_success(REQUANT(PART("1/2"), .variable = room));
}

Test(parts, a_model_without_a_config_is_whole_after_a_kill_while_publishing)
{
    write_source();
    remove_tree("src/config.json");
    const char *wanted = clean_fingerprint(CONVERT());

    expect_exit(REQUANT(PART("1/1"), .fault = "rename:1:kill", .file = "a.md"), KILLED, NULL);
    expect_success(REQUANT(PART("1/1")));
    expect_success(REQUANT(LIST("convert", "out", "next")));
    expect_fingerprint("out", wanted);
}
