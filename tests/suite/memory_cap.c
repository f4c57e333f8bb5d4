/* What no budget foresees also stays under the cap: headers, plans, and a library's own memory. */
#include <stdio.h>

#include "tests/support/batch.h"

SUITE(memory_cap);

static void write_many_tensors(void)
{
    struct model *source = LLAMA(0);

    for (size_t i = 0; i < 30000; i++)
        add_hole(source, text("model.layers.%zu.mlp.experts.%zu.up_proj.weight", i / 500, i % 500),
                 BF16, SHAPE(2, 2));
    write_model(source, "src");
}

/* json-c takes some 70 bytes for each id. */
static void write_long_record(void)
{
    FILE *file = fopen(IDS, "w");

    require(file, IDS);
    fputs("{\"input_ids\": [1", file);
    for (size_t i = 0; i < 1000000; i++)
        fputs(",7", file);
    fputs("]}\n", file);
    require(fclose(file) == 0, IDS);
}

/* Returns whether the command was refused for the cap. */
static bool stays_under(size_t mib, const char *const *words)
{
    const char *capped[24] = { 0 };
    size_t count = 0;

    for (; words[count]; count++)
        capped[count] = words[count];
    capped[count] = text("--max-memory=%zuM", mib);
    struct run *run = REQUANT(capped, .measures_memory = true);
    cr_assert(run->peak_memory > MIB && run->peak_memory <= mib * MIB, "%s: peaked at %zu bytes",
              run->command, run->peak_memory);
    if (run->status == 2)
        EXPECT_REFUSAL(run, text("memory cap of %zu.0 MiB", mib), "--max-memory");
    return run->status == 2;
}

Test(memory_cap, many_tensors_are_refused_before_the_cap_is_passed)
{
    const char *const *commands[] = { LIST("inspect", "src"), LIST("verify", "src"),
                                      LIST("fit", "src", "--device", "910B"), CONVERT("--dry-run"),
                                      QUANTIZE("--dry-run", "--device", "910B") };

    skip_if_sanitized();
    write_many_tensors();
    EACH (words, commands) {
        cr_assert(stays_under(15, *words), "%s", **words);
        stays_under(28, *words);
    }
}

Test(memory_cap, a_cap_that_the_program_fills_finds_the_least_for_many_tensors)
{
    skip_if_sanitized();
    write_many_tensors();
    size_t least = least_mib(QUANTIZE("--device", "910B", "--max-memory", "1M"));
    cr_assert_not(stays_under(least, QUANTIZE("--device", "910B")));
    cr_assert(exists("out/config.json"));
    EXPECT_REFUSAL(REQUANT(LIST("inspect", "src", "--max-memory", "1M")), "memory cap of 1.00 MiB");
}

Test(memory_cap, a_long_record_counts)
{
    skip_if_sanitized();
    write_model(LLAMA(.layers = 1), "src");
    write_long_record();
    stays_under(32, CALIBRATE("--samples", "1", "--seq-len", "64"));

    size_t least = least_mib(CALIBRATE("--samples", "1", "--seq-len", "64", "--max-memory", "1M"));
    cr_assert_not(stays_under(least, CALIBRATE("--samples", "1", "--seq-len", "64")));
}

Test(memory_cap, the_refusal_is_an_event_and_the_result)
{
    skip_if_sanitized();
    write_many_tensors();
    struct run *run = EXPECT_REFUSAL(REQUANT(CONVERT("--json", "--max-memory", "15M")), "cap of");
    json_object *error = json_at(events_of(run, "error"), "/0");
    cr_assert(json_object_equal(printed_by(run), error), "%s", run->out);
    cr_assert_eq(count_at(error, "/exit_status"), 2);
    cr_assert_not(exists("out"));
}
