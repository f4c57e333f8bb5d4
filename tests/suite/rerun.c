/* Running a command again. storage.c does so after a fault at every call. */
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <sys/stat.h>

#include "tests/support/expect.h"

#define SHARD(number) "model-0000" #number "-of-00003.safetensors"

SUITE(rerun);

enum { LONG_AGO = 1000 };

static bool is_from_long_ago(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && status.st_mtime == LONG_AGO;
}

/* The writes are the identity, the first shard, its receipt, and the second shard. */
static struct model *interrupt_after_one_shard(void)
{
    struct model *source = LLAMA(.is_sharded = true);

    write_model(source, "src");
    write_text("src/tokenizer.json", "{}");
    expect_exit(REQUANT(QUANTIZE("--threads", "1"), .fault = "pwrite:4:kill"), 128 + SIGKILL, NULL);
    expect_unfinished("out");
    cr_assert(exists("out/" SHARD(1)) && !exists("out/" SHARD(2)));
    set_modified("out/" SHARD(1), LONG_AGO);
    return source;
}

Test(rerun, finished_shards_are_kept_whatever_the_path_and_threads)
{
    struct model *source = interrupt_after_one_shard();

    move_file("src", "moved");
    EXPECT_REMARK(REQUANT(LIST("quantize", "moved", "out", "--threads", "3")), "continuing");
    expect_quantized(source, "out", "w8a8", BF16, PROJECTIONS);
    cr_assert(is_from_long_ago("out/" SHARD(1)));
}

Test(rerun, a_finished_run_is_left_alone_unless_forced)
{
    check_convert(LLAMA(0));
    set_modified("out/model.safetensors", LONG_AGO);
    expect_text(expect_success(REQUANT(CONVERT()))->out, "Already finished");
    cr_assert(is_from_long_ago("out/model.safetensors"));
    expect_success(REQUANT(CONVERT("--force")));
    cr_assert(!is_from_long_ago("out/model.safetensors"));
}

Test(rerun, lost_and_shortened_files_are_made_again)
{
    static const char *const names[] = { SHARD(2),      "config.json", INDEX_NAME,
                                         MANIFEST_NAME, "vocab.txt",   ".requant/00001.receipt" };

    write_text("src/vocab.txt", "a b c");
    check_convert(LLAMA(.is_sharded = true));
    const char *wanted = fingerprint("out");
    EACH (name, names) {
        remove_tree(text("out/%s", *name));
        expect_no_text(expect_success(REQUANT(CONVERT()))->out, "Already finished");
        expect_fingerprint("out", wanted);
    }
    resize_file("out/" SHARD(3), 100);
    expect_success(REQUANT(CONVERT()));
    expect_fingerprint("out", wanted);
}

Test(rerun, changed_options_are_named_and_need_force)
{
    struct model *source = interrupt_after_one_shard();

    EXPECT_REFUSAL(REQUANT(QUANTIZE("--scheme", "fp8")), "unfinished", "w8a8", "fp8", "--force");
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--dtype", "fp16")), "dtype");
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--skip", "*.o_proj")), "*.o_proj");
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--max-shard-size", "1G")), "max-shard-size");
    EXPECT_REFUSAL(REQUANT(CONVERT()), "command");
    cr_assert(is_from_long_ago("out/" SHARD(1)));

    /* Its shards have the same names and sizes, so old receipts would pass for them. */
    expect_success(REQUANT(QUANTIZE("--scheme", "fp8", "--force")));
    expect_quantized(source, "out", "fp8", BF16, PROJECTIONS);
}

Test(rerun, a_changed_source_is_named_and_needs_force)
{
    static const char *const names[] = { SHARD(1), "tokenizer.json", "config.json" };

    EACH (name, names) {
        start_case(*name);
        interrupt_after_one_shard();
        if (matches("config.json", *name))
            write_text("src/config.json", "{}");
        else
            set_modified(text("src/%s", *name), LONG_AGO);
        EXPECT_REFUSAL(REQUANT(QUANTIZE()), text("%s has changed", *name), "--force");
        expect_success(REQUANT(QUANTIZE("--force")));
        cr_assert(!is_from_long_ago("out/" SHARD(1)));
    }
}

Test(rerun, a_run_that_could_never_finish_gives_way_to_its_remedy)
{
    struct model *source = LLAMA(.is_sharded = true);

    set_value(get_tensor(source, "model.layers.1.mlp.down_proj.weight"), 0, NAN);
    write_model(source, "src");
    EXPECT_REFUSAL(REQUANT(QUANTIZE()), "NaN");
    expect_success(REQUANT(QUANTIZE("--skip", "*.down_proj")));
    expect_quantized(source, "out", "w8a8", BF16, "*.!(*down)_proj");
}

Test(rerun, a_kill_at_any_point_of_a_replacement_never_mixes_two_runs)
{
    write_model(LLAMA(.layers = 1, .is_sharded = true), "src");
    expect_success(REQUANT(CONVERT("--dtype", "fp16")));
    const char *wanted = fingerprint("out");

    for (int n = 1;; n++) {
        expect_success(REQUANT(CONVERT("--force")));
        const char *const *words = CONVERT("--dtype", "fp16", "--force", "--threads", "1");
        if (!REQUANT(words, .fault = text("fsync:%d:kill", n))->was_struck) {
            cr_assert_gt(n, 5);
            break;
        }
        if (exists("out/config.json"))
            expect_fingerprint("out", wanted);
        expect_success(REQUANT(words));
        expect_fingerprint("out", wanted);
    }
}

Test(rerun, an_unfinished_output_is_no_source)
{
    int n = 1;

    write_model(LLAMA(0), "src");
    for (; REQUANT(CONVERT(), .fault = text("rename:%d:kill", n))->was_struck; n++) {
        EXPECT_REFUSAL(REQUANT(LIST("quantize", "out", "next")), "unfinished");
        remove_tree("out");
    }
    cr_assert_gt(n, 3);
}

Test(rerun, a_source_rewritten_within_the_second_has_changed)
{
    write_model(LLAMA(0), "src");
    set_modified("src/model.safetensors", 1000);
    expect_success(REQUANT(CONVERT()));

    struct timespec later[2] = { { 1000, 500000000 }, { 1000, 500000000 } };
    cr_assert_eq(utimensat(AT_FDCWD, "src/model.safetensors", later, 0), 0);
    EXPECT_REFUSAL(REQUANT(CONVERT()), "model.safetensors has changed");
}
