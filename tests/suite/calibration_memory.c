/* Running a model stays under the cap, whatever its depth and however long the text. */
#include <stdlib.h>
#include <string.h>

#include "tests/support/calibration.h"

SUITE(calibration_memory);

static size_t least_mib(const char *const *words)
{
    static const char flag[] = "--max-memory ";
    return strtoul(strstr(EXPECT_REFUSAL(REQUANT(words), flag)->err, flag) + strlen(flag), NULL,
                   10);
}

static struct run *expect_within(size_t mib, struct launch launch)
{
    launch.measures_memory = true;
    struct run *run = expect_success(finish_run(start_run(launch)));

    cr_assert(IS_SANITIZED || (run->peak_memory <= mib * MIB && run->peak_memory > mib * MIB / 3),
              "%s: peaked at %zu bytes", run->command, run->peak_memory);
    return run;
}

#define WITHIN(mib, ...) expect_within(mib, (struct launch){ .words = __VA_ARGS__ })
#define CAP(mib) "--threads", "8", "--max-memory", text("%zuM", mib)

/* 8 MiB of hidden states. */
static void write_long_inputs(void)
{
    write_model(LLAMA(.layers = 1, .hidden = 256), "src");
    write_ids(32, 256);
}

Test(calibration_memory, the_least_cap_holds_and_spilling_changes_nothing)
{
    write_long_inputs();
    size_t least = least_mib(CALIBRATE("--max-memory", "1M"));
    cr_assert(!exists(STATS));
    EXPECT_REMARK(WITHIN(least, CALIBRATE(CAP(least))), "spill", "of 8 threads");
    struct bytes spilled = read_file(STATS);
    remove_tree(STATS);
    expect_no_text(expect_success(REQUANT(CALIBRATE()))->err, "spill");
    cr_assert(same_bytes(read_file(STATS), spilled));
    for (const char **name = list_files("."); *name; name++)
        expect_no_text(*name, "states");
}

Test(calibration_memory, the_least_cap_for_quantize_holds)
{
    skip_if_sanitized();
    write_long_inputs();
    size_t least = least_mib(SMOOTH("--max-memory", "1M"));
    cr_assert(!exists("out"));
    WITHIN(least, SMOOTH(CAP(least)));
}

/* Writing has a check of its own, which comes after that of calibration. */
Test(calibration_memory, the_least_cap_for_a_small_job_works_at_once)
{
    skip_if_sanitized();
    write_inputs(LLAMA(.layers = 8));
    size_t least = least_mib(SMOOTH("--max-memory", "1M"));
    /* So small a job leaves most of its buffers untouched, so the peak has no lower bound. */
    struct run *run = expect_success(REQUANT(SMOOTH(CAP(least)), .measures_memory = true));
    cr_assert_leq(run->peak_memory, least * MIB);
}

Test(calibration_memory, eval_spills_to_the_temporary_folder)
{
    write_long_inputs();
    expect_success(REQUANT(QUANTIZE()));
    size_t least = least_mib(EVAL("out", "--max-memory", "1M"));
    const char *const *words = EVAL("out", "--json", CAP(least));
    EXPECT_FAILURE(REQUANT(words, .variable = "TMPDIR=nowhere"), "nowhere", "hidden states");
    cr_assert_str_eq(WITHIN(least, words, .variable = "TMPDIR=.")->out,
                     expect_success(REQUANT(EVAL("out", "--json")))->out);
}

static size_t peak_at_depth(size_t layers)
{
    struct model *source = LLAMA(.layers = layers, .hidden = 256, .intermediate = 256);

    start_case(text("%zu layers", layers));
    write_inputs(source);
    struct run *run = REQUANT(CALIBRATE("--threads", "1", "--json"), .measures_memory = true);
    cr_assert_leq(run->peak_memory, count_at(json_result(run), "/memory_bytes"));
    return run->peak_memory;
}

/* The smaller model is already larger than what is mapped at once. */
Test(calibration_memory, flat_with_depth)
{
    skip_if_sanitized();
    size_t shallow = peak_at_depth(6), deep = peak_at_depth(18); /* 4 and 12 MiB */
    cr_assert(shallow > MIB && deep <= shallow + 2 * MIB, "%zu and %zu bytes", shallow, deep);
}
