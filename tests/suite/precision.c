/* --precision and --save-every: what a stopped calibration goes on with. */
#include "tests/support/batch.h"

SUITE(precision);

static const char *const precisions[] = { "fp32", "bf16" };

static void interrupt(const char *const *words)
{
    expect_exit(REQUANT(words, .fault = "fsync:2:kill", .file = "stat*.safetensors.partial"),
                KILLED, NULL);
}

Test(precision, a_rerun_keeps_that_of_the_run)
{
    const char *wanted[2];

    write_inputs(LLAMA(.layers = 3));
    for (size_t i = 0; i < 2; i++) {
        wanted[i] = clean_fingerprint(BEST("--precision", precisions[i]));
        interrupt(BEST("--precision", precisions[i]));
        EXPECT_REFUSAL(REQUANT(BEST("--precision", precisions[1 - i])), "precision was");
        EXPECT_REMARK(REQUANT(BEST()), "continuing an earlier calibration");
        expect_fingerprint("out", wanted[i]);
        remove_tree("out");
    }
    cr_assert_str_neq(wanted[0], wanted[1]);
}

Test(precision, calibrate_keeps_it_too_unless_told_otherwise)
{
    write_inputs(LLAMA(.layers = 3));
    for (size_t i = 0; i < 2; i++) {
        interrupt(CALIBRATE("--precision", precisions[i]));
        struct run *run = EXPECT_REMARK(REQUANT(CALIBRATE("--json")), "continuing");
        cr_assert_str_eq(string_at(json_result(run), "/precision"), precisions[i]);
        struct bytes first = read_file(STATS);

        expect_text(expect_success(REQUANT(CALIBRATE()))->out, "Already finished");
        expect_success(REQUANT(CALIBRATE("--precision", precisions[1 - i])));
        cr_assert(!same_bytes(read_file(STATS), first));
        remove_tree(STATS);
    }
}

/* FP16 ends at 65,504, and the first token's activations often pass that. */
Test(precision, activations_beyond_fp16_do_not_overflow)
{
    struct model *source = LLAMA();

    fill(get_tensor(source, "model.layers.0.post_attention_layernorm.weight"), 1e5);
    write_inputs(source);
    expect_success(REQUANT(CALIBRATE("--precision", "bf16")));
}

static size_t points_saved(const char *interval, const char *clock)
{
    remove_tree(STATS);
    write_text("changes", "");
    expect_success(REQUANT(CALIBRATE("--save-every", interval),
                           .variable = text("CHANGE_LOG=changes %s", clock)));
    return count_lines(read_file("changes").data, "rename *.resume *");
}

Test(precision, resume_points_go_by_the_clock)
{
    write_inputs(LLAMA(.layers = 24));
    cr_assert_eq(points_saved("0", "FAKE_CLOCK=1"), 23);
    cr_assert_eq(points_saved("3600", "FAKE_CLOCK=1"), 0);
    size_t some = points_saved("10", "FAKE_CLOCK=1");
    cr_assert(some > 1 && some < 12, "%zu", some);
}

/* In BF16, the gains of sink tokens came out a hundred times too high. */
Test(precision, the_probes_do_not_depend_on_it)
{
    const char *name = "model.layers.0.mlp.down_proj.sensitivity";
    struct bytes found[2];

    write_inputs(LLAMA());
    for (size_t i = 0; i < 2; i++) {
        expect_success(REQUANT(CALIBRATE("--precision", precisions[i])));
        struct bytes file = read_file(STATS);
        size_t length = load_code(I64, file.data, 0);
        json_object *header = parse_strict_json(file.data + 8, length);
        size_t offset = 8 + length + count_at(header, text("/%s/data_offsets/0", name));

        found[i] = (struct bytes){ file.data + offset, 3 * sizeof(float) };
    }
    cr_assert(same_bytes(found[0], found[1]));
}

Test(precision, a_torn_resume_point_is_removed)
{
    write_inputs(LLAMA(.layers = 3));
    expect_exit(REQUANT(CALIBRATE(), .fault = "fsync:2:kill", .file = "*.resume.partial"), KILLED,
                NULL);
    cr_assert(exists(STATS ".resume.partial"));
    expect_success(REQUANT(CALIBRATE("--save-every", "30")));
    cr_assert(!exists(STATS ".resume.partial"));
}
