/* The command lines of the scripts that requant replaces, most as their READMEs give them. */
#include <wordexp.h>

#include "tests/support/calibration.h"
#include "tests/support/mixture.h"

#define SPELLING "in requant's own spelling: requant "
#define DENSE "quantize --model_path src --save_directory out "
#define DEEPSEEK "quantize --model_path src --save_path out "
#define STATIC "quantize src out --scheme w8a8-static --format ascend"
#define DYNAMIC "quantize src out --scheme w8a8 --format ascend"
#define ON_IDS " --calib " IDS " --samples 128"
#define LETTERS "abcdefghijklmnopqrstuvwxyz"

SUITE(scripts);

static struct run *run_line(const char *line)
{
    wordexp_t words;

    require(wordexp(line, &words, WRDE_NOCMD) == 0, line);
    return REQUANT((const char *const *)words.we_wordv);
}

/* The line prints `native` as its spelling, and that writes the same files. */
static void expect_translation(struct model *source, const char *line, const char *native)
{
    start_case(line);
    write_inputs(source);
    write_letter_tokenizer();
    EXPECT_REMARK(run_line(line), text(SPELLING "%s\n", native));
    const char *files = fingerprint("out");

    remove_tree("out");
    expect_no_text(expect_success(run_line(native))->err, SPELLING);
    expect_fingerprint("out", files);
}

Test(scripts, fp8_cast_bf16)
{
    struct model *source = LLAMA(.is_fp8 = true, .is_sharded = true);

    expect_translation(source, "convert --input-fp8-hf-path src --output-bf16-hf-path=out",
                       "convert src out --dtype bf16");
    expect_converted(source, "out", BF16);
}

Test(scripts, quant_deepseek_w8a8)
{
    static const char *const cases[][2] = {
        { DEEPSEEK "--dynamic --disable_anti --trust_remote_code True", DYNAMIC " --method rtn" },
        { DEEPSEEK "--disable_anti --anti_method m4 --dynamic", DYNAMIC " --method rtn" },
        { DEEPSEEK "--batch_size 4 --calib_dataset " IDS " --mindie_format --from_bf16",
          STATIC "-legacy" ON_IDS },
        { DEEPSEEK "--anti_dataset " IDS " --quant_mtp float --dynamic",
          DYNAMIC " --skip 'model.layers.2.*'" ON_IDS },
        { DEEPSEEK "--batch_size 8 --anti_dataset " IDS " --calib_dataset " IDS
                   " --anti_method m4 --quant_mtp mix --rot --trust_remote_code True",
          STATIC " --method best" ON_IDS },
    };

    EACH (item, cases)
        expect_translation(MIXTURE(.predicts = true), (*item)[0], (*item)[1]);
}

Test(scripts, four_bits)
{
    expect_translation(
        LLAMA(.intermediate = 128),
        DENSE "--w_bit 4 --a_bit 16 --is_lowbit True --open_outlier False --group_size 64 "
              "--anti_method ''",
        "quantize src out --scheme w4a16 --format ascend --group-size 64 --method rtn");
    expect_translation(MIXTURE(0),
                       DEEPSEEK "--w_bit 4 --is_dynamic True --group_size 256 --disable_anti",
                       "quantize src out --scheme w4a8 --format ascend --method rtn");
}

Test(scripts, quant_qwen_and_quantifier)
{
    static const char *const cases[][2] = {
        { DENSE "--calib_file " IDS
                " --w_bit 8 --a_bit 8 --device_type npu --trust_remote_code True",
          STATIC ON_IDS " --skip '*.mlp.down_proj'" },
        { DENSE "--calib_file " IDS " --disable_names lm_head --anti_method m4 --model_type qwen2",
          STATIC " --method smooth" ON_IDS },
        { DENSE "--w_bit 8 --a_bit 16 --anti_method '' --part_file_size 4 --trust_remote_code",
          "quantize src out --scheme w8a16 --format ascend --method rtn --max-shard-size 4G" },
        { DENSE "--w_bit 4 --fraction 0.011 --co_sparse True --use_sigma True --calib_file " IDS,
          "quantize src out --scheme w8a8s --format ascend" ON_IDS },
        { DENSE "--use_kvcache_quant True --calib_file " IDS, STATIC " --kv-cache int8" ON_IDS },
        { DENSE "--is_dynamic True --calib_file '' --calib_texts 'a b' " LETTERS LETTERS,
          DYNAMIC " --samples 128 --calib-text 'a b' --calib-text " LETTERS LETTERS },
        { DENSE "--is_dynamic False --calib_file " IDS " --device 310P --samples 2",
          STATIC ON_IDS " --device 310P --samples 2" },
    };

    EACH (item, cases)
        expect_translation(LLAMA(0), (*item)[0], (*item)[1]);
}

static const char *down_projections(const char *flags)
{
    const char *kinds = "";

    remove_tree("out");
    expect_success(run_line(text(DENSE "--is_dynamic True --anti_method '' %s", flags)));
    struct model *output = read_output_named("out", "quant_model_weights", true);
    for (int i = 0; i < 2; i++)
        kinds = text("%s %s", kinds, stored_scheme(output, text("layers.%d.mlp.down_proj", i)));
    return kinds + 1;
}

Test(scripts, the_same_layers_stay_float)
{
    write_model(LLAMA(.is_tied = true), "src");
    cr_assert_str_eq(down_projections("--trust_remote_code True"), "float float");
    cr_assert_str_eq(down_projections("--trust_remote_code"), "w8a8 w8a8");
    cr_assert_str_eq(down_projections("--model_type qwen2 --disable_names lm_head"), "w8a8 w8a8");
    cr_assert_str_eq(down_projections("--disable_names model.layers.1.mlp.down_proj lm_head"),
                     "w8a8 float");
}

Test(scripts, notes)
{
    const char *line = DENSE "--dry-run --device_type npu --tp_size 4 --anti_method m2 "
                             "--calib_file " IDS " --anti_calib_file other.jsonl";

    write_inputs(LLAMA(0));
    EXPECT_REMARK(run_line(line), "--device_type has no effect", "--tp_size has no effect",
                  "--anti_method m2: requant searches", "other.jsonl is not used");
    expect_no_text(expect_success(run_line(text("%s --quiet", line)))->err, "note");
    EXPECT_REMARK(run_line(DENSE "--dry-run --calib_file " IDS), "suit both", "down_proj");
}

Test(scripts, refusals)
{
    static const char *const cases[][2] = {
        { DENSE "--w_bit 2", "--w_bit 2 is not implemented" },
        { DENSE "--co_sparse True", "only with --w_bit 4" },
        { DENSE "--a_bit 4", "--a_bit 4 is not implemented" },
        { DENSE "--act_method 3", "--act_method 3 is not implemented" },
        { DENSE "--disable_level L5", "--disable_level L5 is not implemented" },
        { DENSE "--w_sym False", "--w_sym False is not implemented" },
        { DEEPSEEK "--fa_quant --mindie_format", "--fa_quant True is not implemented" },
        { DEEPSEEK "--layer_count 3", "--layer_count 3 is not implemented" },
        { DEEPSEEK "--quant_mtp all", "'all' is not one of" },
        { DEEPSEEK "--rot=1", "takes no value" },
        { DENSE "--anti_method m9", "'m9' is not one of" },
        { DENSE "--is_dynamic yes", "'yes' is not True or False" },
        { DENSE "--disable_names", "needs a value" },
        { DENSE "--calib_file " IDS " --disable_names model.layers.9.mlp.down_proj",
          "matches no module" },
        { DENSE "--calib_file " IDS " --calib_texts abc", "keep one" },
        { "quantize src --save_path out", "the source must be too" },
        { "convert --model_path src --save_path out", "is a flag of `requant quantize`" },
    };

    write_inputs(LLAMA(0));
    EACH (item, cases) {
        EXPECT_REFUSAL(run_line((*item)[0]), (*item)[1]);
        cr_assert_not(exists("out"), "%s", (*item)[0]);
    }
}

Test(scripts, inline_text_equals_a_file_of_it)
{
    write_model(LLAMA(0), "src");
    write_letter_tokenizer();
    write_text("text.jsonl", "\"" LETTERS "\"\n\"a \\\"b\\\"\\n" LETTERS "\"\n");
    expect_success(run_line("calibrate src filed --calib text.jsonl"));
    expect_success(run_line("calibrate src inline --calib-text " LETTERS
                            " --calib-text 'a \"b\"\n" LETTERS "'"));
    cr_assert(same_bytes(read_file("filed"), read_file("inline")));
}

Test(scripts, an_ignored_flag_alone_warns_of_the_defaults_that_it_brings)
{
    write_inputs(LLAMA(0));
    EXPECT_REMARK(REQUANT(SMOOTH("--batch_size", "4", "--quiet")), "warning", "--format ascend");
    expect_no_text(expect_success(run_line(DEEPSEEK "--batch_size 4 --calib " IDS " --force"))->err,
                   "defaults");
}
