/* Disks that are full, failing or limited. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/support/batch.h"

SUITE(storage);

/* Two windows and a little, so that the direct path is taken. */
static struct model *write_large_model(void)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_encoded(source, "first.weight", BLOCK_FP8, SHAPE(130, 129));
    add_hole(source, "filler", BF16, SHAPE(WINDOW_BYTES));
    add_encoded(source, "last.weight", BLOCK_FP8, SHAPE(130, 129));
    write_model(source, "src");
    return source;
}

/* The fault strikes at each such call in turn; the same command must then finish the job. */
static void sweep(const char *call, const char *action, const char *phrase)
{
    const char *const *words = QUANTIZE("--threads", "1");
    int n = 1;

    write_model(LLAMA(.layers = 1, .is_sharded = true, .is_fp8 = true), "src");
    write_text("src/docs/a.md", "text");
    const char *source = fingerprint("src"), *wanted = clean_fingerprint(words);
    for (;; n++) {
        struct run *run = REQUANT(words, .fault = text("%s:%d:%s", call, n, action));
        if (!run->was_struck)
            break;
        expect_exit(run, phrase ? 1 : KILLED, phrase ? LIST("error: ", phrase) : NULL);
        expect_only_whole_files(wanted);
        expect_success(REQUANT(words));
        expect_fingerprint("out", wanted);
        remove_tree("out");
    }
    cr_assert_gt(n, 5, "%s was hardly called", call);
    expect_fingerprint("src", source);
}

Test(storage, the_real_disk_with_nothing_preloaded)
{
    struct model *source = write_large_model();

    expect_success(REQUANT(CONVERT(), .is_bare = true));
    expect_converted(source, "out", BF16);
}

Test(storage, a_full_disk_at_each_write)
{
    sweep("pwrite", "ENOSPC", "No space left on device");
}

Test(storage, an_error_at_each_sync)
{
    sweep("fsync", "EIO", "Input/output error");
}

Test(storage, an_error_at_each_close)
{
    sweep("close", "ENOSPC", "No space left on device");
}

Test(storage, an_error_at_each_rename)
{
    sweep("rename", "EIO", "Input/output error");
}

Test(storage, an_error_at_each_read)
{
    sweep("pread", "EIO", "cannot read at offset");
}

Test(storage, a_kill_at_each_write)
{
    sweep("pwrite", "kill", NULL);
}

Test(storage, a_kill_at_each_sync)
{
    sweep("fsync", "kill", NULL);
}

Test(storage, faults_in_the_middle_of_a_large_shard)
{
    static const char *const faults[] = { "pwrite:2:ENOSPC", "pwrite:3:EIO" };
    struct model *source = write_large_model();

    EACH (fault, faults) {
        EXPECT_FAILURE(REQUANT(CONVERT("--threads", "1"), .fault = *fault),
                       "out/model.safetensors");
        expect_fingerprint("out", "");
        for (const char **name = list_files("out"); *name; name++)
            cr_assert_lt(file_size(text("out/%s", *name)), MIB, "%s still takes space", *name);
    }
    expect_success(REQUANT(CONVERT()));
    expect_converted(source, "out", BF16);
}

Test(storage, what_a_file_system_lacks_is_done_without)
{
    static const char *const faults[] = { "mmap:0:ENODEV",  "direct:0:EINVAL", "lock:0:ENOSYS",
                                          "pwrite:0:short", "pwrite:2:EINTR",  "pread:0:short",
                                          "pread:1:EINTR" };

    write_large_model();
    const char *wanted = clean_fingerprint(CONVERT());
    EACH (fault, faults) {
        cr_assert(expect_success(REQUANT(CONVERT("--force"), .fault = *fault))->was_struck, "%s",
                  *fault);
        expect_fingerprint("out", wanted);
    }
}

Test(storage, direct_writes_refused_after_the_flag_was_taken)
{
    struct model *source = write_large_model();

    if (!expect_success(REQUANT(CONVERT(), .fault = "direct-write:0:EINVAL"))->was_struck)
        cr_skip_test("this file system has no direct writes");
    expect_converted(source, "out", BF16);
}

Test(storage, reserving_space_fails_or_is_unknown)
{
    struct model *source = write_large_model();

    if (!expect_success(REQUANT(CONVERT(), .fault = "fallocate:0:ENOSYS"))->was_struck)
        cr_skip_test("no space is reserved on this file system");
    expect_converted(source, "out", BF16);
    EXPECT_FAILURE(REQUANT(CONVERT("--force"), .fault = "fallocate:1:ENOSPC"),
                   "out/model.safetensors", "No space left on device");
    expect_fingerprint("out", "");
}

Test(storage, too_little_room_is_refused_up_front_and_a_dry_run_warns)
{
    static const char room[] = "FAKE_FREE_BYTES=1048576";

    write_large_model();
    EXPECT_FAILURE(REQUANT(CONVERT(), .variable = room), "not enough space", "needs 8.",
                   "1048576 bytes");
    EXPECT_REMARK(REQUANT(CONVERT("--dry-run"), .variable = room), "warning", "not enough space");
    cr_assert(!exists("out"));
}

Test(storage, the_room_of_a_replaced_model_counts)
{
    write_large_model();
    expect_success(REQUANT(CONVERT()));
    expect_success(REQUANT(CONVERT("--force"), .variable = "FAKE_FREE_BYTES=1048576"));
}

Test(storage, fp8_to_int8_needs_room_for_the_result_alone)
{
    write_model(LLAMA(.hidden = 256, .intermediate = 512, .is_fp8 = true), "src");
    EXPECT_FAILURE(REQUANT(CONVERT(), .variable = "FAKE_FREE_BYTES=1500000"), "not enough space");
    expect_success(REQUANT(QUANTIZE(), .variable = "FAKE_FREE_BYTES=1500000"));
}

Test(storage, a_file_size_limit)
{
    write_model(LLAMA(0), "src");
    EXPECT_FAILURE(REQUANT(CONVERT(), .file_size_limit = 64 * KIB), "out/model.safetensors",
                   "File too large", "--max-shard-size");
    expect_unfinished("out");
    expect_success(REQUANT(CONVERT("--max-shard-size", "64K"), .file_size_limit = 64 * KIB));
}

/* Far from the end a mapping faults; within the last page it reads as zeros. */
Test(storage, a_source_cut_short_during_the_run)
{
    static const size_t losses[] = { 6 * MIB, 1 };

    EACH (loss, losses) {
        start_case(text("%zu bytes lost", *loss));
        struct model *source = write_large_model();
        struct run *run = REQUANT_STOPPED(CONVERT("--threads", "2"), .fault = "pwrite:1:stop");
        resize_file("src/model.safetensors", file_size("src/model.safetensors") - *loss);
        EXPECT_FAILURE(finish_run(run), "src/model.safetensors", "at offset", "cut short");
        expect_fingerprint("out", "");

        write_model(source, "src");
        expect_success(REQUANT(CONVERT()));
        expect_converted(source, "out", BF16);
    }
}

Test(storage, a_source_rewritten_during_the_run)
{
    write_model(LLAMA(0), "src");
    set_modified("src/model.safetensors", 1000);
    struct run *run = REQUANT_STOPPED(CONVERT(), .fault = "pwrite:1:stop");
    write_model(LLAMA(.seed = 1), "src");
    EXPECT_FAILURE(finish_run(run), "src/model.safetensors", "changed while in use");
    expect_fingerprint("out", "");
}

#define NOT_AS_ROOT .heeds_permissions = true

Test(storage, a_folder_that_cannot_be_written_is_named_before_work)
{
    const char *const *commands[] = {
        LIST("convert", "src", "shut"),
        LIST("convert", "src", "shut/new/out"),
        LIST("quantize", "src", "shut/out", "--calib", IDS),
        LIST("calibrate", "src", "shut/stats", "--calib", IDS),
        LIST("calibrate", "src", "shut/new/stats", "--calib", IDS, "--dry-run"),
    };
    static const char cause[] = "shut: cannot write in this folder: Permission denied";

    write_inputs(LLAMA(0));
    require(mkdir("shut", 0555) == 0, "shut");
    EACH (words, commands)
        EXPECT_FAILURE(REQUANT(*words, NOT_AS_ROOT), cause);
    expect_text(REQUANT(LIST("convert", "src", "shut/out", "--dry-run"), NOT_AS_ROOT)->err, cause);
}

Test(storage, a_finished_folder_may_be_read_only)
{
    write_model(LLAMA(0), "src");
    expect_success(REQUANT(CONVERT()));
    require(chmod("out", 0555) == 0, "out");
    struct run *run = REQUANT(CONVERT(), NOT_AS_ROOT);
    require(chmod("out", 0755) == 0, "out");
    expect_success(run);
}

Test(storage, a_killed_calibration_counts_its_own_files_as_room)
{
    write_model(LLAMA(.layers = 3), "src");
    write_ids(16, 64);
    const char *refusal =
        EXPECT_FAILURE(REQUANT(CALIBRATE(), .variable = "FAKE_FREE_BYTES=0"), "not enough")->err;
    size_t disk = strtoul(strchr(refusal, '(') + 1, NULL, 10) + 8 * KIB;

    expect_exit(REQUANT(CALIBRATE(), .fault = "rename:2:kill", .file = "*.resume"), KILLED, NULL);
    size_t taken = file_size(STATS ".resume") + file_size(STATS ".resume.partial");
    EXPECT_REMARK(REQUANT(CALIBRATE(), .variable = text("FAKE_FREE_BYTES=%zu", disk - taken)),
                  "continuing");
}

Test(storage, a_broken_link_names_its_target)
{
    write_model(LLAMA(0), "src");
    remove_tree("src/model.safetensors");
    make_link("src/model.safetensors", "../unmounted/weights");
    expect_no_text(EXPECT_REFUSAL(REQUANT(CONVERT()), "../unmounted/weights")->err, "download");
}

Test(storage, only_json_that_ends_early_is_to_be_downloaded_again)
{
    write_model(LLAMA(0), "src");
    write_text("src/config.json", "{\"a\": 1,, \"b\": 2}");
    expect_no_text(EXPECT_REFUSAL(REQUANT(CONVERT()), "correct it")->err, "download");
    write_text("src/config.json", "{\"a\": 1, \"b");
    EXPECT_REFUSAL(REQUANT(CONVERT()), "download it again");
}
