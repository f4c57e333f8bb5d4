/* The command line. */
#include "tests/support/expect.h"

SUITE(arguments);

static void expect_help(const char *const *words, const char *const *phrases)
{
    struct run *run = expect_success(REQUANT(words));

    cr_assert_str_empty(run->err);
    for (; *phrases; phrases++)
        expect_text(run->out, *phrases);
}

Test(arguments, help_has_flags_and_examples)
{
    expect_help(LIST("--help"), LIST("convert", "quantize", "Examples:", "Exit status"));
    expect_help(LIST("convert", "-h"),
                LIST("Examples:", "--dtype", "--dry-run", "--force", "--max-shard-size",
                     "--threads", "--max-memory", "--json", "--quiet"));
    expect_help(LIST("quantize", "src", "--help"),
                LIST("Examples:", "--scheme", "--method", "--skip", "w8a16"));
    expect_help(LIST("help", "eval"), LIST("--max-kl"));
    expect_help(LIST("--version"), LIST("requant " REQUANT_VERSION "\n"));
}

Test(arguments, bad_usage)
{
    write_model(LLAMA(0), "src");
    EXPECT_EARLY_REFUSAL(LIST(NULL), "Usage:");
    EXPECT_EARLY_REFUSAL(LIST("quantise", "src", "out"), "quantise", "quantize");
    EXPECT_EARLY_REFUSAL(LIST("convert", "src"), "SRC DST");
    EXPECT_EARLY_REFUSAL(LIST("convert", "src", ""), "empty");
    EXPECT_EARLY_REFUSAL(CONVERT("third"), "SRC DST");
    EXPECT_EARLY_REFUSAL(CONVERT("--forc"), "--forc: unknown flag");
    EXPECT_EARLY_REFUSAL(CONVERT("--scheme", "w8a8"), "not a flag of this command");
    EXPECT_EARLY_REFUSAL(CONVERT("--force=no"), "takes no value");
    EXPECT_EARLY_REFUSAL(CONVERT("--dtype"), "needs a value");
    EXPECT_EARLY_REFUSAL(CONVERT("--dtype", "--force"), "needs a value");
}

Test(arguments, bad_values_name_the_flag_and_the_value)
{
    static const char *const cases[][2] = {
        { "--dtype", "fp32" },         { "--scheme", "w2a16" },
        { "--scheme", "float" },       { "--method", "magic" },
        { "--format", "gguf" },        { "--threads", "0" },
        { "--threads", "-1" },         { "--threads", "2x" },
        { "--threads", "4294967297" }, { "--max-memory", "0" },
        { "--max-memory", "-1G" },     { "--max-memory", "4X" },
        { "--max-memory", "G" },       { "--max-memory", "nan" },
        { "--max-shard-size", "1e9" }, { "--max-shard-size", "99999999999T" },
    };

    write_model(LLAMA(0), "src");
    EACH (item, cases)
        EXPECT_EARLY_REFUSAL(QUANTIZE((*item)[0], (*item)[1]), (*item)[0],
                             text("'%s'", (*item)[1]));
}

Test(arguments, flags_go_anywhere_until_two_dashes)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    expect_success(REQUANT(LIST("convert", "--dtype=float16", "src", "--quiet", "--", "-out")));
    expect_converted(source, "-out", F16);
}
