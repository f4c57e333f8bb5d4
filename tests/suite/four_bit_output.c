/* INT4 weights in each format: their codes, the choices that the target makes, and refusals. */
#include <math.h>

#include "tests/support/ascend.h"
#include "tests/support/mixture.h"

SUITE(four_bit_output);

#define W4A16 "--scheme", "w4a16"
#define W4A8 "--scheme", "w4a8"
#define ASCEND "--engine", "vllm-ascend"
#define EXPERT "model.layers.1.mlp.experts.2."

static struct tensor *matrix_of(const struct model *model, const char *module)
{
    return part_of(model, module, "weight");
}

static int code_at(const struct model *output, const char *module, size_t row, size_t col)
{
    const struct tensor *packed = find_tensor(output, text("%s.weight_packed", module));

    if (packed) {
        uint8_t byte = packed->data[row * packed->shape.dims[1] * 4 + col / 2];
        return (col % 2 ? byte / 16 : byte % 16) - 8;
    }
    const struct tensor *pairs = matrix_of(output, module);
    uint8_t byte = pairs->data[row / 2 * pairs->shape.dims[1] + col];
    int nibble = row % 2 ? byte / 16 : byte % 16;
    return nibble < 8 ? nibble : nibble - 16;
}

/* Each code is the nearest for its scale. Returns the RMS error, relative. */
static double expect_nearest(const struct model *source, const struct model *output,
                             const char *module)
{
    const struct tensor *weight = matrix_of(source, module),
                        *scales = part_of(output, module, "weight_scale");
    size_t cols = weight->shape.dims[1], group = cols / scales->shape.dims[1];
    double errors = 0, squares = 0;

    for (size_t i = 0; i < element_count(weight->shape); i++) {
        double value = weight_at(weight, i), scale = value_at(scales, i / group);
        int code = code_at(output, module, i / cols, i % cols);
        if (fabs(code - fmax(fmin(value / scale, 7), -8)) > 0.5001)
            cr_assert_fail("%s: %g / %g has the code %d", module, value, scale, code);
        errors += pow(value - code * scale, 2);
        squares += value * value;
    }
    return sqrt(errors / squares);
}

static void expect_scale_bias(const struct model *output, const char *module, size_t shares)
{
    const struct tensor *bias = part_of(output, module, "scale_bias"),
                        *scales = part_of(output, module, "weight_scale");
    size_t rows = scales->shape.dims[0], width = matrix_of(output, module)->shape.dims[1] / shares;

    expect_layout(bias, F32, SHAPE(rows, shares));
    for (size_t i = 0; i < rows * shares; i++) {
        int sum = 0;
        for (size_t col = 0; col < width; col++)
            sum += code_at(output, module, i / shares, i % shares * width + col);
        cr_assert_eq(value_at(bias, i), 8 * value_at(scales, i / shares) * sum, "%s", module);
    }
}

static void make_normal(struct tensor *tensor, uint64_t seed)
{
    for (size_t i = 0; i < element_count(tensor->shape); i++) {
        double radius = sqrt(-2 * log((double)(random_below(&seed, 1 << 30) + 1) / (1 << 30)));
        set_value(tensor, i, 0.02 * radius * cos((double)random_below(&seed, 6283185) / 1e6));
    }
}

/* With max / 7 for a scale, the errors would be 15.7% and 11.7%. */
Test(four_bit_output, the_search_finds_good_scales_for_normal_rows)
{
    struct model *source = MIXTURE(.width = 4096, .hidden = 128);

    make_normal(matrix_of(source, EXPERT "down_proj"), 1);
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE(W4A8, ASCEND)));
    cr_assert_lt(expect_nearest(source, read_ascend("out"), EXPERT "down_proj"), 0.11);
    expect_success(REQUANT(QUANTIZE(W4A8, "--device", "BW1000", "--force")));
    cr_assert_lt(expect_nearest(source, read_output("out"), EXPERT "down_proj"), 0.11);
    expect_success(REQUANT(QUANTIZE(W4A8, "--layer", "*.experts.*=w4a16", "--force")));
    cr_assert_lt(expect_nearest(source, read_output("out"), EXPERT "down_proj"), 0.102);
}

Test(four_bit_output, a_far_outlier_and_a_row_of_zeros_get_sound_scales)
{
    struct model *source = MIXTURE(.width = 4096);
    struct tensor *weight = matrix_of(source, EXPERT "down_proj");

    make_normal(weight, 2);
    set_value(weight, 5, 0.5);
    for (size_t i = 4096; i < 2 * 4096; i++)
        set_value(weight, i, 0);
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE(W4A8, ASCEND)));
    struct model *output = read_ascend("out");
    expect_nearest(source, output, EXPERT "down_proj");
    cr_assert_lt(value_at(part_of(output, EXPERT "down_proj", "weight_scale"), 0), 0.5 / 7 / 2);
    cr_assert_gt(value_at(part_of(output, EXPERT "down_proj", "weight_scale"), 1), 0);
}

/* The experts take several windows, whose edges cut pairs of rows. */
Test(four_bit_output, w4a8_for_ascend_has_its_scale_bias_and_its_keys)
{
    struct model *source = MIXTURE(.predicts = true, .hidden = 720, .width = 1040);

    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE(W4A8, "--device", "910B")));
    struct model *output = read_ascend("out");
    for (int expert = 0; expert < 4; expert++)
        for (const char *const *part = LIST("gate", "up", "down"); *part; part++) {
            const char *module = text("model.layers.1.mlp.experts.%d.%s_proj", expert, *part);
            expect_nearest(source, output, module);
            expect_scale_bias(output, module, **part == 'd' ? 16 : 1);
        }
    json_object *description = read_json("out/" DESCRIPTION);
    cr_assert_str_eq(string_at(description, "/" EXPERT "up_proj.scale_bias"), "W4A8_DYNAMIC");
    cr_assert_str_eq(string_at(description, "/model.layers.2.mlp.experts.0.up_proj.weight"),
                     "W8A8_DYNAMIC");
    cr_assert_str_eq(string_at(description, "/model_quant_type"), "W8A8_DYNAMIC");
    cr_assert_eq(count_at(description, "/group_size"), 0);
    cr_assert_str_eq(string_at(output->config, "/moe_quantize"), "w4a8_dynamic");
    cr_assert_str_eq(string_at(output->config, "/mtp_quantize"), "w8a8_dynamic");
    EXPECT_SOUND(VERIFY("out", "--device", "910B"));
    EXPECT_PROBLEM(VERIFY("out", "--device", "310P"), "no 4-bit kernels");
}

Test(four_bit_output, attention_is_static_where_the_vendors_recipe_has_it)
{
    write_inputs(MIXTURE(0));
    json_object *result = json_result(REQUANT(SMOOTH(W4A8, "--device", "910B", "--json")));
    cr_assert_gt(count_at(result, "/layers/w8a8-static"), 0);
    cr_assert_eq(count_at(result, "/layers/w4a8"), 12);
}

Test(four_bit_output, the_target_and_the_widths_choose_the_groups)
{
    static const struct {
        const char *flag, *value, *format;
        size_t hidden, group;
        bool has_experts, is_experts_only;
    } cases[] = {
        { "--device", "A100", "compressed-tensors", 128, 128, false, false },
        { "--device", "A100", "compressed-tensors", 192, 64, false, false },
        { "--group-size", "32", "compressed-tensors", 128, 32, false, false },
        { "--device", "910B", "ascend", 128, 128, false, false },
        { "--device", "A100", "compressed-tensors", 128, 128, true, false },
        { "--device", "910B", "compressed-tensors", 128, 32, true, true },
        { "--device", "BW1100", "compressed-tensors", 128, 32, true, true },
        { "--engine", "vllm-ascend", "compressed-tensors", 128, 32, true, true },
    };

    EACH (one, cases) {
        start_case(text("%s %s, width %zu", one->flag, one->value, one->hidden));
        struct model *source =
            LLAMA(.hidden = one->hidden, .intermediate = 256, .experts = one->has_experts ? 2 : 0);
        write_model(source, "src");
        json_object *result =
            json_result(REQUANT(QUANTIZE(W4A16, one->flag, one->value, "--json")));
        cr_assert_eq(count_at(result, "/group_size"), one->group, "%s", current_case());
        cr_assert_str_eq(string_at(result, "/format"), one->format, "%s", current_case());
        struct model *output = *one->format == 'a' ? read_ascend("out") : read_output("out");
        if (one->is_experts_only)
            cr_assert(is_ignored(output, Q_PROJ) && matrix_of(output, Q_PROJ)->dtype == BF16);
        else
            expect_nearest(source, output, Q_PROJ);
    }
}

static const char *decoded(const char *folder)
{
    expect_success(REQUANT(LIST("convert", folder, "decoded", "--dtype", "fp32", "--force")));
    const struct tensor *weight = matrix_of(read_output("decoded"), EXPERT "down_proj");
    return text("%a %a %a", value_at(weight, 0), value_at(weight, 777), row_sum(weight, 9));
}

/* With no --method too, and where its groups have to be cut smaller. */
Test(four_bit_output, an_int4_source_keeps_its_codes)
{
    write_model(MIXTURE(.hidden = 128, .width = 128), "src");
    expect_success(REQUANT(QUANTIZE(W4A8, ASCEND)));
    const char *wanted = decoded("out");

    EXPECT_REMARK(REQUANT(LIST("quantize", "out", "hygon", W4A8, "--device", "BW1000")),
                  "with their own codes");
    cr_assert_str_eq(decoded("hygon"), wanted);
    expect_success(REQUANT(LIST("quantize", "hygon", "groups", W4A16, ASCEND)));
    cr_assert_str_eq(decoded("groups"), wanted);
    struct run *run = EXPECT_REMARK(REQUANT(LIST("quantize", "groups", "gpu", W4A16, "--json")),
                                    "4-bit codes as they are");
    cr_assert_eq(count_at(printed_by(run), "/group_size"), 32);
    cr_assert_str_eq(decoded("gpu"), wanted);
}

Test(four_bit_output, fit_and_a_cache_keep_a_sources_codes_too)
{
    write_inputs(LLAMA(.hidden = 128, .intermediate = 128));
    expect_success(REQUANT(LIST("quantize", "src", "int4", "--method", "rtn", W4A16, "--group-size",
                                "32", "--skip", "*.self_attn.*")));
    json_object *whole = json_result(REQUANT(LIST("fit", "int4", "--device", "H100", "--json")));
    json_object *alone =
        json_result(REQUANT(LIST("fit", "int4/config.json", "--device", "H100", "--json")));
    cr_assert_eq(count_at(alone, "/options/5/weight_bytes"),
                 count_at(whole, "/options/5/weight_bytes"));

    EXPECT_REMARK(
        REQUANT(LIST("quantize", "int4", "a", W4A16, "--calib", IDS, "--kv-cache", "fp8")),
        "with their own codes");
    EXPECT_REMARK(REQUANT(LIST("quantize", "int4", "b", W4A16, "--calib", IDS)),
                  "--method rtn would keep them");
}

Test(four_bit_output, fit_takes_smaller_groups_for_more_devices)
{
    write_model(LLAMA(.hidden = 128, .intermediate = 128), "src");
    json_object *fit =
        json_result(REQUANT(LIST("fit", "src", "--device", "H100", "--count", "2", "--json")));
    expect_text(string_at(fit, "/options/5/command"), "--group-size 64");
}

Test(four_bit_output, bytes_depend_on_neither_threads_nor_parts_nor_a_stop)
{
    write_inputs(MIXTURE(.hidden = 128, .width = 128));
    for (const char *const *scheme = LIST("w4a8", "w4a16"); *scheme; scheme++) {
#define FLAGS "--scheme", *scheme, ASCEND, "--max-shard-size", "64K"
        expect_success(REQUANT(BEST(FLAGS, "--force", "--threads", "1")));
        const char *of_best = fingerprint("out");
        remove_tree("out");
        cr_assert(REQUANT(BEST(FLAGS, "--threads", "5"), .fault = "rename:3:kill")->was_struck);
        expect_success(REQUANT(BEST(FLAGS)));
        expect_fingerprint("out", of_best);

        expect_success(REQUANT(QUANTIZE(FLAGS, "--force")));
        const char *of_rounding = fingerprint("out");
        remove_tree("out");
        expect_success(REQUANT(QUANTIZE(FLAGS, "--part", "2/2")));
        expect_success(REQUANT(QUANTIZE(FLAGS, "--part", "1/2")));
        expect_fingerprint("out", of_rounding);
    }
    EXPECT_REFUSAL(REQUANT(QUANTIZE(W4A8, ASCEND, "--max-shard-size", "64K")), "scheme was");
}

Test(four_bit_output, another_group_size_is_another_run)
{
    write_model(LLAMA(.intermediate = 128), "src");
    expect_success(REQUANT(QUANTIZE(W4A16)));
    expect_text(expect_success(REQUANT(QUANTIZE(W4A16, "--group-size", "64")))->out,
                "Already finished");
    EXPECT_REFUSAL(REQUANT(QUANTIZE(W4A16, "--group-size", "32")), "group-size was 64");
}

Test(four_bit_output, what_cannot_run_is_refused_early)
{
    write_model(MIXTURE(0), "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A8, "--device", "310P"), "no 4-bit kernels");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A16, "--device", "910A"), "no 4-bit kernels");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A16, "--device", "V100"), "no 4-bit kernels");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A8, "--device", "A100"), "no kernel for W4A8", "w4a16");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A8, ASCEND, "--format", "compressed-tensors"),
                         "refuses packed");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A8, "--format", "ascend-legacy"), "legacy layout");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A8, ASCEND, "--layer", "*.shared_experts.*=w4a8"),
                         "outside routed experts");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A8, ASCEND, "--skip", "*.experts.*"), "is for routed experts");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A8, ASCEND, "--group-size", "64"), "--group-size is for");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A16, "--group-size", "48"), "32, 64, 128");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A16, ASCEND, "--group-size", "64"), "--group-size 32");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A16), "_proj is [", "[8, 32]");

    write_model(LLAMA(.intermediate = 128), "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A8, ASCEND), "outside routed experts", "w4a16");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A16, ASCEND), "only for routed experts");
    EXPECT_EARLY_REFUSAL(QUANTIZE(W4A16, "--engine", "mindie", "--group-size", "32"),
                         "no groups of 32");
}

Test(four_bit_output, w8a8s_has_few_codes_and_names_the_next_step)
{
    struct model *source = LLAMA(.hidden = 256);
    size_t counts[256] = { 0 };
    double entropy = 0;

    make_normal(matrix_of(source, Q_PROJ), 3);
    write_inputs(source);
    struct run *run = EXPECT_REMARK(
        REQUANT(SMOOTH("--scheme", "w8a8s", "--layer", "*.q_proj=w8a8s")), "unconfirmed");
    expect_text(run->out, "sparse_compressor --model_path out --save_directory out-w8a8sc");
    struct model *output = read_ascend("out");
    cr_assert_str_eq(string_at(output->config, "/torch_dtype"), "float16");
    cr_assert_null(find_tensor(output, Q_PROJ ".weight_scale"));
    for (size_t i = 0; i < 256 * 256; i++)
        counts[matrix_of(output, Q_PROJ)->data[i]]++;
    EACH (count, counts)
        entropy -= *count ? (double)*count / 65536 * log2((double)*count / 65536) : 0;
    cr_assert(entropy > 3.5 && entropy < 4.2, "%g bits", entropy);

    remove_tree("out");
    EXPECT_EARLY_REFUSAL(SMOOTH("--scheme", "w8a8s", "--device", "910B"),
                         "only for the compressor");
    EXPECT_EARLY_REFUSAL(SMOOTH("--scheme", "w8a8sc"), "is not one of");
}
