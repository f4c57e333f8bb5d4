/* Work is cut into windows of 4 MiB of the output, wherever their edges fall. */
#include "tests/support/expect.h"

#define WEIGHT "a.down_proj.weight"

SUITE(windows);

static void expect_same_bytes_however_run(const char *command)
{
    static const char *const threads[] = { "1", "3", "16" };
    const char *wanted = fingerprint("out");

    EACH (count, threads) {
        expect_success(REQUANT(LIST(command, "src", "out", "--force", "--threads", *count)));
        expect_fingerprint("out", wanted);
    }
    expect_success(
        REQUANT(LIST(command, "src", "out", "--force"), .variable = "REQUANT_KERNELS=c"));
    expect_fingerprint("out", wanted);
}

Test(windows, conversion_across_edges_with_any_threads_and_kernels)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_random(source, "copied", BF16, SHAPE(2100, 1001));
    add_encoded(source, WEIGHT, BLOCK_FP8, SHAPE(700, 3001));
    source->shard++;
    add_random(source, "cast", F16, SHAPE(2100, 1001));
    check_convert(source);
    expect_same_bytes_however_run("convert");
}

Test(windows, rows_across_edges_with_any_threads_and_kernels)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_encoded(source, WEIGHT, BLOCK_FP8, SHAPE(1500, 3001));
    add_random(source, "b.down_proj.weight", BF16, SHAPE(900, 5003));
    check_quantize(source, PROJECTIONS);
    expect_same_bytes_however_run("quantize");
}

/* A hole of `filler` bytes moves the edge of the first window through a small layer. Its codes
 * are odd in number, so that an edge also cuts a scale in two. */
Test(windows, an_edge_at_each_place_in_codes_and_scales)
{
    struct model *source = new_model(NULL);
    struct tensor *filler = add_hole(source, "filler", U8, SHAPE(WINDOW_BYTES - KIB));

    add_random(source, WEIGHT, BF16, SHAPE(3, 3));
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE()));
    size_t fitting = filler->shape.dims[0] + WINDOW_BYTES - file_size("out/model.safetensors");

    for (size_t beyond = 0; beyond <= 3 * 3 + 3 * 2; beyond++) {
        start_case(text("%zu bytes beyond", beyond));
        filler->shape.dims[0] = fitting + beyond;
        check_quantize(source, PROJECTIONS);
        cr_assert_eq(file_size("out/model.safetensors"), WINDOW_BYTES + beyond);
    }
}

Test(windows, padded_rows_across_an_edge)
{
    struct model *source = new_model(NULL);

    add_hole(source, "filler", I32, SHAPE(WINDOW_BYTES / 4 - 1000));
    add_random(source, WEIGHT, BF16, SHAPE(9, 1001));
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE("--scheme", "w8a16")));
    expect_quantized(source, "out", "w8a16", BF16, PROJECTIONS);
}

Test(windows, scales_that_fill_a_window_of_their_own)
{
    struct model *source = new_model(NULL);

    add_random(source, WEIGHT, BF16, SHAPE(3 * MIB + 1, 1));
    check_quantize(source, PROJECTIONS);
}

Test(windows, the_widest_row_and_one_too_wide)
{
    struct model *source = new_model(NULL);
    struct tensor *weight = add_random(source, WEIGHT, F32, SHAPE(1, MIB + 1));

    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE(), "a.down_proj", "over the limit");
    weight->shape = SHAPE(1, MIB);
    check_quantize(source, PROJECTIONS);
}
