/* Memory is bounded by the cap and not by the model. The large sources are holes. */
#include "tests/support/calibration.h"

SUITE(memory);

static void write_hollow_model(size_t layers, size_t rows)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    for (size_t i = 0; i < layers; i++) {
        add_hole(source, text("layers.%zu.up_proj.weight", i), E4M3, SHAPE(rows, 4096));
        add_hole(source, text("layers.%zu.up_proj.weight_scale_inv", i), F32,
                 SHAPE(rows / 128, 32));
    }
    write_model(source, "src");
}

static size_t peak_of(const char *const *words)
{
    remove_tree("out");
    size_t peak = expect_success(REQUANT(words, .measures_memory = true))->peak_memory;
    cr_assert_gt(peak, WINDOW_BYTES, "the peak was not measured");
    return peak;
}

Test(memory, a_cap_too_low_names_the_least_that_works)
{
    static const char *const commands[] = { "convert", "quantize" };

    write_hollow_model(2, 4096);
    EACH (command, commands) {
        remove_tree("out");
        size_t least = least_mib(LIST(*command, "src", "out", "--max-memory", "1M"));
        cr_assert(!exists("out"));
        size_t peak = peak_of(
            LIST(*command, "src", "out", "--threads", "8", "--max-memory", text("%zuM", least)));
        cr_assert(IS_SANITIZED || (peak <= least * MIB && peak > least * MIB / 2),
                  "%zu bytes under a cap of %zu MiB", peak, least);
    }
}

Test(memory, the_cap_lowers_the_threads_and_holds)
{
    skip_if_sanitized();
    write_hollow_model(1, 32768);
    cr_assert_leq(peak_of(QUANTIZE("--threads", "64", "--max-memory", "40M")), 40 * MIB);

    struct run *run =
        REQUANT(QUANTIZE("--threads", "64", "--max-memory", "40M", "--force", "--json"),
                .fault = "mmap:0:ENODEV", .measures_memory = true);
    size_t threads = count_at(json_result(EXPECT_REMARK(run, "of 64 threads")), "/threads");
    cr_assert(threads > 1 && threads < 10 && run->was_struck);
    cr_assert_leq(run->peak_memory, 40 * MIB);
}

Test(memory, flat_with_depth)
{
    skip_if_sanitized();
    write_hollow_model(4, 512);
    size_t shallow = peak_of(QUANTIZE("--threads", "1"));
    write_hollow_model(64, 512);
    cr_assert_leq(peak_of(QUANTIZE("--threads", "1")), shallow + 2 * MIB);
}

#define CRAMPED .address_limit = (256 * MIB)

Test(memory, a_shard_far_larger_than_the_address_space)
{
    skip_if_sanitized();
    struct model *source = new_model(NULL);

    add_hole(source, "table", BF16, SHAPE(20 * GIB));
    write_model(source, "src");
    struct run *run = REQUANT(CONVERT("--dry-run", "--json"), CRAMPED);
    cr_assert_eq(count_at(json_result(run), "/output_bytes"), 40 * GIB);

    write_hollow_model(1, 65536);
    expect_success(REQUANT(QUANTIZE("--threads", "1"), CRAMPED));
}

Test(memory, planning_a_hundred_thousand_tensors)
{
    skip_if_sanitized();
    struct model *source = new_model(BLOCK_FP8_RULES);

    for (size_t i = 0; i < 50000; i++) {
        const char *name =
            text("model.layers.%zu.mlp.experts.%zu.up_proj.weight", i / 500, i % 500);
        add_hole(source, name, E4M3, SHAPE(128, 128));
        add_hole(source, text("%s_scale_inv", name), F32, SHAPE(1, 1));
    }
    write_model(source, "src");
    cr_assert_leq(peak_of(QUANTIZE("--dry-run")), 256 * MIB);
}

/* libgomp would exit. */
Test(memory, an_address_limit_costs_threads_or_is_named)
{
    skip_if_sanitized();
    write_inputs(LLAMA());

    EXPECT_FAILURE(REQUANT(SMOOTH(NULL), .address_limit = 28 * MIB), "free address space",
                   "ulimit -v");
    cr_assert_not(exists("out"));
    EXPECT_REMARK(REQUANT(SMOOTH("--threads", "8"), CRAMPED), "of 8 threads", "ulimit -v");
    EXPECT_REMARK(REQUANT(CONVERT("--threads", "64", "--force"), CRAMPED), "of 64 threads");
}

/* This limit counts only the addresses that can be written to. */
Test(memory, a_data_limit_costs_threads_or_is_named)
{
    skip_if_sanitized();
    write_inputs(LLAMA());

    EXPECT_FAILURE(REQUANT(SMOOTH(NULL), .data_limit = 8 * MIB), "(ulimit -d)");
    cr_assert_not(exists("out"));
    EXPECT_REMARK(REQUANT(SMOOTH("--threads", "8"), .data_limit = 200 * MIB), "of 8 threads",
                  "ulimit -d");
}
