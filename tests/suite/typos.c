/* Mistyped and pasted command lines. */
#include "tests/support/expect.h"

SUITE(typos);

Test(typos, the_nearest_name_is_suggested)
{
    EXPECT_REFUSAL(REQUANT(LIST("inpsect", "src")), "did you mean inspect?");
    EXPECT_REFUSAL(REQUANT(CONVERT("--dryrun")), "did you mean --dry-run?");
    EXPECT_REFUSAL(REQUANT(CONVERT("--dtpye=fp16")), "did you mean --dtype?");
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--model-path", "src")), "did you mean --model_path?");
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--scheme", "w8a8_static")), "did you mean w8a8-static?");
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--engine", "mindei")), "did you mean mindie?");
    EXPECT_REFUSAL(REQUANT(CONVERT("--device", "901B")), "did you mean 910B?");
    EXPECT_REFUSAL(REQUANT(CONVERT("--device", "Atlas 300I Dou")), "did you mean 300I-Duo?");
}

Test(typos, nothing_is_suggested_from_afar)
{
    expect_no_text(EXPECT_REFUSAL(REQUANT(LIST("download")), "convert")->err, "did you mean");
    expect_no_text(EXPECT_REFUSAL(REQUANT(CONVERT("--wizardry")), "unknown flag")->err,
                   "did you mean");
    expect_no_text(EXPECT_REFUSAL(REQUANT(CONVERT("--device", "Gaudi3")), "K100_AI")->err,
                   "did you mean");
}

Test(typos, pasted_dashes_are_named)
{
    static const char *const words[] = { "\u2013force", "\u2014force", "-\u2013force",
                                         "--dry\u2011run", "\uff0d\uff0dforce" };

    write_model(LLAMA(0), "src");
    EACH (word, words)
        EXPECT_EARLY_REFUSAL(CONVERT(*word), *word, "en dash");
    EXPECT_EARLY_REFUSAL(LIST("quantize", "--model_path", "src", "\u2013save_path", "out"),
                         "en dash");
}

Test(typos, a_path_may_have_a_dash)
{
    struct model *source = LLAMA(0);

    write_model(source, "\u2013src");
    expect_success(REQUANT(LIST("convert", "\u2013src", "a\u2013b")));
    expect_converted(source, "a\u2013b", BF16);
}
