/* Running a calibrated `quantize` again. */
#include "tests/support/batch.h"

#define FIRST_SHARD "out/model-00001-of-00003.safetensors"

SUITE(calibration_rerun);

/* Returns what it should end as. */
static const char *interrupt_after_one_shard(void)
{
    write_inputs(LLAMA(.is_sharded = true));
    const char *wanted = clean_fingerprint(SMOOTH());
    interrupt_once_there_is("out/.requant/00001.receipt", SMOOTH("--threads", "1"));
    expect_unfinished("out");
    cr_assert(exists(FIRST_SHARD));
    return wanted;
}

Test(calibration_rerun, the_statistics_and_finished_shards_are_kept)
{
    const char *wanted = interrupt_after_one_shard();

    expect_no_text(EXPECT_REMARK(REQUANT(SMOOTH()), "continuing")->err, "calibrating");
    expect_fingerprint("out", wanted);
    expect_text(expect_success(REQUANT(SMOOTH()))->out, "Already finished");
}

Test(calibration_rerun, a_kill_at_any_write_ends_in_the_same_bytes)
{
    write_inputs(LLAMA(.layers = 1));
    expect_success(REQUANT(SMOOTH()));
    const char *wanted = fingerprint("out");

    for (int n = 1;; n += 2) {
        remove_tree("out");
        if (!REQUANT(SMOOTH("--threads", "1"), .fault = text("pwrite:%d:kill", n))->was_struck) {
            cr_assert_gt(n, 12);
            break;
        }
        expect_success(REQUANT(SMOOTH()));
        expect_fingerprint("out", wanted);
        cr_assert(!exists(OWN_STATS ".partial"));
    }
}

Test(calibration_rerun, other_text_or_another_method_needs_force)
{
    interrupt_after_one_shard();
    EXPECT_REFUSAL(REQUANT(SMOOTH("--seq-len", "39")), "calibration text", "--force");
    EXPECT_REFUSAL(REQUANT(QUANTIZE()), "method", "--force");
    write_ids(4, 30);
    EXPECT_REFUSAL(REQUANT(SMOOTH()), "calibration text", "--force");

    expect_success(REQUANT(LIST("quantize", "src", "fresh", "--calib", IDS)));
    expect_success(REQUANT(SMOOTH("--force")));
    expect_fingerprint("out", fingerprint("fresh"));
}

/* Another CPU would find other divisors, so no shard may outlive its statistics. */
Test(calibration_rerun, lost_statistics_take_the_shards_with_them)
{
    const char *wanted = interrupt_after_one_shard();
    flip_byte(FIRST_SHARD, file_size(FIRST_SHARD) - 1);
    remove_tree(OWN_STATS);
    expect_no_text(EXPECT_REMARK(REQUANT(SMOOTH()), "calibrating")->err, "continuing");
    expect_fingerprint("out", wanted);
}

Test(calibration_rerun, damaged_statistics_come_with_a_remedy)
{
    const char *wanted = interrupt_after_one_shard();

    resize_file(OWN_STATS, file_size(OWN_STATS) - 100);
    EXPECT_REFUSAL(REQUANT(SMOOTH()), "delete " OWN_STATS);
    remove_tree(OWN_STATS);
    expect_success(REQUANT(SMOOTH()));
    expect_fingerprint("out", wanted);
}

Test(calibration_rerun, other_statistics_need_force)
{
    write_inputs(LLAMA(0));
    expect_success(REQUANT(CALIBRATE()));
    expect_success(REQUANT(FROM_STATS()));
    expect_success(REQUANT(CALIBRATE("--samples", "1")));
    EXPECT_REFUSAL(REQUANT(FROM_STATS()), "statistics", "--force");
}
