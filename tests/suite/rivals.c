/* Two runs of the same work at once. The first is held still while the second runs. */
#include "tests/support/batch.h"

#define NO_LOCKS .variable = "NO_LOCKS=1"
#define IN_A_SHARD .fault = "pwrite:1:stop", .file = "0000*"
#define IN_THE_SECOND_LAYER .fault = "fsync:2:stop", .file = "stat*.safetensors.partial"
#define SMALL LLAMA(.layers = 3, .hidden = 32, .intermediate = 32, .is_sharded = true)

SUITE(rivals);

Test(rivals, a_part_keeps_out_its_twin_and_a_plain_run_but_not_the_other_part)
{
    write_model(SMALL, "src");
    const char *wanted = clean_fingerprint(CONVERT());
    struct run *first = REQUANT_STOPPED(CONVERT("--part", "1/2"), IN_A_SHARD);

    EXPECT_FAILURE(REQUANT(CONVERT("--part", "1/2")), "another requant");
    EXPECT_FAILURE(REQUANT(CONVERT("--part", "2/3")), "another requant"); /* a shard in common */
    EXPECT_FAILURE(REQUANT(CONVERT()), "another requant");
    EXPECT_FAILURE(REQUANT(QUANTIZE("--part", "2/2", "--force")), "another requant");
    expect_success(REQUANT(CONVERT("--part", "2/2")));
    expect_unfinished("out");
    expect_success(finish_run(first));
    expect_finished(wanted);
}

Test(rivals, a_plain_run_keeps_out_every_part)
{
    write_model(SMALL, "src");
    const char *wanted = clean_fingerprint(CONVERT());
    struct run *first = REQUANT_STOPPED(CONVERT(), IN_A_SHARD);

    EXPECT_FAILURE(REQUANT(CONVERT("--part", "2/2")), "another requant");
    EXPECT_FAILURE(REQUANT(CONVERT("--part", "9/9")), "another requant"); /* it has no shard */
    expect_success(finish_run(first));
    expect_finished(wanted);
}

Test(rivals, a_run_waits_for_the_part_that_publishes_and_can_be_stopped_meanwhile)
{
    write_model(SMALL, "src");
    const char *wanted = clean_fingerprint(CONVERT());
    struct run *first =
        REQUANT_STOPPED(CONVERT("--part", "1/1"), .fault = "rename:1:stop", .file = "config.json");
    struct run *patient = REQUANT_STOPPED(CONVERT(), .fault = "lock:1:stop");
    struct run *cancelled = REQUANT_STOPPED(CONVERT(), .fault = "lock:1:stop");

    kill(patient->pid, SIGCONT);
    kill(cancelled->pid, SIGCONT);
    kill(cancelled->pid, SIGTERM);
    expect_exit(finish_run(cancelled), 128 + SIGTERM, NULL);
    expect_success(finish_run(first));
    expect_text(expect_success(finish_run(patient))->out, "Already finished");
    expect_finished(wanted);
}

Test(rivals, a_second_calibration_is_kept_out)
{
    write_inputs(SMALL);
    const char *wanted = clean_fingerprint(SMOOTH("--method", "best"));
    struct run *first = REQUANT_STOPPED(SMOOTH("--method", "best"), IN_THE_SECOND_LAYER);

    EXPECT_FAILURE(REQUANT(SMOOTH("--method", "best")), "another requant");
    expect_success(finish_run(first));
    expect_finished(wanted);
}

Test(rivals, a_second_calibrate_is_kept_out)
{
    write_inputs(SMALL);
    expect_success(REQUANT(LIST("calibrate", "src", "clean", "--calib", IDS)));
    struct run *first = REQUANT_STOPPED(CALIBRATE(), IN_THE_SECOND_LAYER);

    EXPECT_FAILURE(REQUANT(CALIBRATE()), "another requant");
    EXPECT_REFUSAL(REQUANT(CALIBRATE("--samples", "1")), "unfinished calibration");
    cr_assert(exists(STATS ".resume"));
    expect_success(finish_run(first));
    cr_assert(same_bytes(read_file(STATS), read_file("clean")));
}

Test(rivals, a_calibrate_that_ends_leaves_the_next_ones_file_alone)
{
    write_inputs(SMALL);
    expect_success(REQUANT(LIST("calibrate", "src", "clean", "--calib", IDS, "--samples", "1")));
    struct run *first = REQUANT_STOPPED(CALIBRATE(), .fault = "fsync:3:stop", .file = "work");
    cr_assert(exists(STATS));
    struct run *second = REQUANT_STOPPED(CALIBRATE("--samples", "1"), IN_THE_SECOND_LAYER);

    expect_success(finish_run(first));
    expect_success(finish_run(second));
    cr_assert(same_bytes(read_file(STATS), read_file("clean")));
}

/* Either may fail. */
Test(rivals, without_locks_twins_spoil_nothing)
{
    const struct {
        const char *const *words, *fault, *file;
    } cases[] = {
        { CONVERT(), "pwrite:1:stop", "00002-*" },
        { CONVERT(), "rename:1:stop", "*.safetensors" },
        { CONVERT(), "rename:1:stop", "config.json" },
        { CONVERT("--part", "1/1", "--compress"), "pwrite:2:stop", "00002-*" },
        { CONVERT("--part", "1/1"), "rename:1:stop", MANIFEST_NAME },
        { SMOOTH(), "fsync:2:stop", "stat*.safetensors.partial" },
        { SMOOTH("--method", "best"), "fsync:2:stop", "best.work" },
    };

    write_inputs(SMALL);
    EACH (item, cases) {
        name_case(text("case %td", item - cases));
        const char *wanted = clean_fingerprint(item->words);
        struct run *first = REQUANT_STOPPED(item->words, .fault = item->fault, .file = item->file,
                                            .has_one_core = true, NO_LOCKS);
        struct run *second =
            REQUANT_STOPPED(item->words, .fault = "pwrite:2:stop", .has_one_core = true, NO_LOCKS);
        cr_assert_leq(finish_run(first)->status, 2, "%s", first->err);
        expect_only_whole_files(wanted);
        cr_assert_leq(finish_run(second)->status, 2, "%s", second->err);
        expect_only_whole_files(wanted);
        expect_text(second->err, "has no locks");
        expect_success(REQUANT(item->words, NO_LOCKS));
        expect_fingerprint("out", wanted);
        remove_tree("out");
    }
}

Test(rivals, without_locks_two_calibrates_spoil_nothing)
{
    write_inputs(SMALL);
    expect_success(REQUANT(LIST("calibrate", "src", "clean", "--calib", IDS)));
    struct run *first = REQUANT_STOPPED(CALIBRATE(), IN_THE_SECOND_LAYER, NO_LOCKS);

    expect_success(REQUANT(CALIBRATE(), NO_LOCKS));
    cr_assert_leq(finish_run(first)->status, 1);
    cr_assert(same_bytes(read_file(STATS), read_file("clean")));
}

/* Each stops at the point, while the other part runs from start to end. */
Test(rivals, without_locks_parts_do_not_disturb_each_other)
{
    static const char *const files[] = { "run.json", "shares.json", "*.safetensors", "*.receipt" };

    write_model(SMALL, "src");
    const char *wanted = clean_fingerprint(CONVERT());
    EACH (file, files) {
        name_case(*file);
        struct run *first = REQUANT_STOPPED(CONVERT("--part", "1/2"), .fault = "rename:1:stop",
                                            .file = *file, NO_LOCKS);
        expect_success(REQUANT(CONVERT("--part", "2/2"), NO_LOCKS));
        expect_success(finish_run(first));
        expect_finished(wanted);
        remove_tree("out");
    }
}
