/* Running a model stays under the cap, whatever its size and however long the text. */
#include "tests/support/calibration.h"
#include "tests/support/mixture.h"

SUITE(calibration_memory);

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

static void expect_same_without_spilling(void)
{
    struct bytes spilled = read_file(STATS);
    remove_tree(STATS);
    expect_no_text(expect_success(REQUANT(CALIBRATE()))->err, "spill");
    cr_assert(same_bytes(read_file(STATS), spilled));
}

Test(calibration_memory, the_least_cap_holds_and_spilling_changes_nothing)
{
    write_long_inputs();
    size_t least = least_mib(CALIBRATE("--max-memory", "1M"));
    cr_assert(!exists(STATS));
    EXPECT_REMARK(WITHIN(least, CALIBRATE(CAP(least))), "spill", "of 8 threads");
    expect_same_without_spilling();
    for (const char **name = list_files("."); *name; name++)
        expect_no_text(*name, "states");
}

Test(calibration_memory, the_least_cap_for_experts_holds_and_spilling_changes_nothing)
{

    write_model(MIXTURE(.hidden = 256), "src");
    write_ids(32, 128); /* 4 MiB of hidden states, and as much of the experts' inputs */
    size_t least = least_mib(CALIBRATE("--max-memory", "1M"));
    struct run *run =
        REQUANT(CALIBRATE("--max-memory", text("%zuM", least)), .measures_memory = true);
    EXPECT_REMARK(run, "spill");
    cr_assert(IS_SANITIZED || run->peak_memory <= least * MIB, "%zu bytes", run->peak_memory);

    expect_same_without_spilling();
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

static size_t peak_of(const char *name, struct model *source)
{
    start_case(name);
    write_inputs(source);
    struct run *run = REQUANT(CALIBRATE("--threads", "1", "--json"), .measures_memory = true);
    cr_assert_leq(run->peak_memory, count_at(json_result(run), "/memory_bytes"));
    return run->peak_memory;
}

/* Here and below, the smaller model is already larger than what is mapped at once. */
Test(calibration_memory, flat_with_depth)
{
    skip_if_sanitized();
    size_t shallow = peak_of("4 MiB", LLAMA(.layers = 6, .hidden = 256, .intermediate = 256));
    size_t deep = peak_of("12 MiB", LLAMA(.layers = 18, .hidden = 256, .intermediate = 256));
    cr_assert(shallow > MIB && deep <= shallow + 2 * MIB, "%zu and %zu bytes", shallow, deep);
}

Test(calibration_memory, flat_in_the_number_of_experts)
{
    skip_if_sanitized();
    size_t few = peak_of("4.5 MiB", MIXTURE(.experts = 12, .hidden = 256, .width = 256));
    size_t many = peak_of("18 MiB", MIXTURE(.experts = 48, .hidden = 256, .width = 256));
    cr_assert(few > MIB && many <= few + 2 * MIB, "%zu and %zu bytes", few, many);
}
