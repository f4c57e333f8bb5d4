/* Routed experts, fused into 3-D tensors or each with its own. */
#include <math.h>
#include <string.h>

#include "tests/support/ascend.h"

#define EXPERTS "model.layers.0.mlp.experts"

SUITE(experts);

/* The border between gate and up rows is inside a block. */
enum { COUNT = 3, HIDDEN = 136, WIDTH = 72 };

static struct model *fused_model(struct encoding encoding, struct shape gate_up, struct shape down)
{
    struct model *model = new_model(encoding.block_rows ? BLOCK_FP8_RULES : NULL);

    add_random(model, "model.layers.0.self_attn.o_proj.weight", BF16, SHAPE(8, HIDDEN));
    add_random(model, "model.layers.0.mlp.gate.weight", BF16, SHAPE(COUNT, HIDDEN));
    add_encoded(model, EXPERTS ".gate_up_proj", encoding, gate_up);
    add_encoded(model, EXPERTS ".down_proj", encoding, down);
    return model;
}

static struct model *usual_model(struct encoding encoding)
{
    return fused_model(encoding, SHAPE(COUNT, WIDTH + WIDTH, HIDDEN), SHAPE(COUNT, HIDDEN, WIDTH));
}

/* Adds what the output should have in the place of `fused`. */
static void split(struct model *model, const char *fused, const char *const *leaves, size_t parts)
{
    struct tensor *whole = get_tensor(model, fused);
    size_t rows = whole->shape.dims[1] / parts, cols = whole->shape.dims[2];

    whole->is_part = true;
    for (size_t i = 0; i < COUNT * parts; i++) {
        const char *name = text(EXPERTS ".%zu.%s.weight", i / parts, leaves[i % parts]);
        struct tensor *part = add_random(model, name, whole->scale ? F32 : BF16, SHAPE(rows, cols));
        for (size_t k = 0; k < rows * cols; k++)
            set_value(part, k, weight_at(whole, i * rows * cols + k));
    }
}

static struct model *with_experts_split(struct model *model)
{
    split(model, EXPERTS ".gate_up_proj", LIST("gate_proj", "up_proj"), 2);
    split(model, EXPERTS ".down_proj", LIST("down_proj"), 1);
    return model;
}

Test(experts, convert_keeps_them_fused_and_quantize_splits_them)
{
    const struct encoding encodings[] = { { .dtype = BF16 },
                                          BLOCK_FP8,
                                          { .dtype = E4M3, .scale_dtype = BF16 } };

    EACH (encoding, encodings) {
        struct model *source = usual_model(*encoding);
        check_convert(source);
        expect_success(REQUANT(QUANTIZE("--force")));
        expect_quantized(with_experts_split(source), "out", "w8a8", BF16, PROJECTIONS);
    }
}

Test(experts, skipped_fused_experts_are_split_in_float)
{
    struct model *source = usual_model((struct encoding){ .dtype = BF16 });

    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE("--skip", "*.experts.*")));
    expect_quantized(with_experts_split(source), "out", "w8a8", BF16, "*.o_proj");
}

Test(experts, transposed_ones_convert_but_are_not_quantized)
{
    struct model *source =
        fused_model(BLOCK_FP8, SHAPE(COUNT, HIDDEN, WIDTH + WIDTH), SHAPE(COUNT, WIDTH, HIDDEN));

    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE(), EXPERTS ".gate_up_proj", "transposed", "Llama-4");
    check_convert(source);
}

/* gpt-oss's layout, or without the biases, Llama 4's. */
static struct model *transposed_model(const char *family, struct encoding encoding)
{
    struct model *model = of_family(
        fused_model(encoding, SHAPE(COUNT, HIDDEN, WIDTH + WIDTH), SHAPE(COUNT, WIDTH, HIDDEN)),
        family);

    if (!strcmp(family, "gpt_oss")) {
        add_random(model, EXPERTS ".gate_up_proj_bias", BF16, SHAPE(COUNT, WIDTH + WIDTH));
        add_random(model, EXPERTS ".down_proj_bias", BF16, SHAPE(COUNT, HIDDEN));
    }
    write_model(model, "src");
    return model;
}

Test(experts, transposed_ones_return_to_their_places_through_int8)
{
    const struct encoding encodings[] = { { .dtype = BF16 }, BLOCK_FP8 };

    for (const char *const *family = LIST("llama4_text", "gpt_oss"); *family; family++) {
        EACH (encoding, encodings) {
            start_case(*family);
            struct model *source = transposed_model(*family, *encoding);
            expect_success(REQUANT(QUANTIZE("--force")));
            EXPECT_SOUND(VERIFY("out"));
            expect_success(REQUANT(LIST("convert", "out", "back", "--force")));

            struct model *back = read_output("back");
            for (const char *const *name = LIST(EXPERTS ".gate_up_proj", EXPERTS ".down_proj");
                 *name; name++) {
                struct tensor *before = get_tensor(source, *name), *after = get_tensor(back, *name);
                double error = 0, size = 0;
                for (size_t i = 0; i < COUNT * before->shape.dims[1] * before->shape.dims[2]; i++) {
                    error += fabsf(weight_at(after, i) - weight_at(before, i));
                    size += fabsf(weight_at(before, i));
                }
                cr_assert(error > 0 && error < 0.05 * size, "%s: %g of %g", *name, error, size);
            }
        }
    }
}

Test(experts, those_with_biases_stay_float_for_ascend)
{
    transposed_model("gpt_oss", (struct encoding){ .dtype = BF16 });
    EXPECT_REMARK(REQUANT(QUANTIZE("--engine", "vllm-ascend", "--dry-run")), "experts stay float",
                  "convert");
    expect_success(REQUANT(QUANTIZE()));
    EXPECT_PROBLEM(VERIFY("out", "--engine", "vllm-ascend"), "gate_up_proj", "no biases");
}

Test(experts, verify_knows_who_takes_only_stacks)
{
    write_model(of_family(LLAMA(.experts = 3), "gpt_oss"), "src");
    EXPECT_PROBLEM(VERIFY("src"), "vLLM skips", EXPERTS ".0.gate_proj");
    write_model(of_family(LLAMA(.experts = 3), "llama4_text"), "src");
    EXPECT_DOUBT(VERIFY("src"), "only in stacks", "requant convert");
}

Test(experts, half_of_a_fused_pair_is_refused)
{
    struct model *source = LLAMA(0);

    add_random(source, EXPERTS ".gate_up_proj", BF16, SHAPE(2, 8, 64));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(QUANTIZE(), EXPERTS ".gate_up_proj", "lack");
}

Test(experts, skipping_one_skips_all_of_its_layer)
{
    struct model *source = LLAMA(.experts = 3);

    write_model(source, "src");
    EXPECT_REMARK(REQUANT(QUANTIZE("--skip", EXPERTS ".1.down_proj")), "also applies to",
                  EXPERTS ".0.gate_proj");
    expect_quantized(source, "out", "w8a8", BF16, "*@(self_attn|layers.1).*_proj");
}
