/* Names stay text, wherever they are written, and neither names nor links lead out of DST. */
#include <stdio.h>
#include <string.h>

#include "tests/support/calibration.h"

SUITE(names);

#define STATISTICS "statistics.safetensors"
#define ODD "a\"b\\c'$(touch mark)`\033[2J\xc2\x9b\r\n%s%n\xe4\xb8\xad"

static void expect_harmless(struct run *run)
{
    const char *shown = text("%s%s", run->out, run->err);

    cr_assert_null(strpbrk(shown, "\033\r"), "%s: %s", run->command, shown);
    expect_no_text(shown, "\xc2\x9b");
    expect_text(shown, "\\x1b");
}

Test(names, survive_in_headers_indexes_and_descriptions)
{
    struct model *source = LLAMA(0);

    add_random(source, ODD ".weight", BF16, SHAPE(4));
    write_model(source, "src");
    write_text("src/" ODD, "a side file");
    expect_success(REQUANT(CONVERT()));
    expect_converted(source, "out", BF16);
    expect_success(REQUANT(LIST("verify", "out")));

    expect_success(REQUANT(QUANTIZE("--format", "ascend", "--force")));
    json_object *description = read_json("out/quant_model_description.json");
    cr_assert_str_eq(string_at(description, "/" ODD ".weight"), "FLOAT");
}

Test(names, survive_in_json_results)
{
    struct model *source = LLAMA(0);

    json_object_object_add(source->config, "model_type", json_object_new_string(ODD));
    write_model(source, ODD);
    write_text(ODD "/" ODD, "a side file");
    json_object *result = json_result(REQUANT(LIST("inspect", ODD, "--json")));
    cr_assert_str_eq(string_at(result, "/model_type"), ODD);
    cr_assert_str_eq(string_at(result, "/side_files/0"), ODD);
}

Test(names, that_no_loader_could_decode_are_refused)
{
    static const char *const cases[] = { "\xed\xa0\x80", "\xc0\xaf", "\xf4\x90\x80\x80" };

    EACH (name, cases) {
        write_raw_shard(
            "src", requoted(text("{'%s':{'dtype':'U8','shape':[1],'data_offsets':[0,1]}}", *name)),
            1);
        EXPECT_EARLY_REFUSAL(CONVERT(), "not UTF-8");
    }
}

Test(names, cannot_drive_the_terminal)
{
    struct model *source = LLAMA(0);

    json_object_object_add(source->config, "model_type", json_object_new_string(ODD));
    add_random(source, ODD ".weight", BF16, SHAPE(4, 4));
    write_model(source, "src");
    write_text("src/" ODD, "a side file");
    write_text("src/" ODD ".safetensors", "a stray");
    expect_harmless(REQUANT(LIST("inspect", "src")));
    expect_harmless(REQUANT(LIST("verify", "src")));
    expect_harmless(REQUANT(QUANTIZE()));
    move_file("src", ODD);
    expect_harmless(expect_success(REQUANT(LIST("fit", ODD, "--device", "910B"))));
    remove_tree(ODD "/model.safetensors");
    expect_harmless(EXPECT_REFUSAL(REQUANT(LIST("fit", ODD, "--device", "910B")), "model_type"));
}

/* Each float layer's name, read as a regex, would match its quantized neighbour too, or not
 * compile. */
Test(names, are_literal_in_regexes)
{
    static const char *const cases[][2] = {
        { "a+", "aa" },   { "a|b", "b" },   { "[ab]", "a" }, { "\\d", "a\\d" }, { "(", "a(" },
        { "a{2}", "aa" }, { "a.b", "a_b" }, { "a$", "a" },   { "\\Q", "Q" },
    };

    EACH (item, cases) {
        struct model *source = new_model(NULL);
        const char *kept = text("%s.q_proj", (*item)[0]), *other = text("%s.q_proj", (*item)[1]);
        start_case(kept);
        add_random(source, text("%s.weight", kept), BF16, SHAPE(4, 4));
        add_random(source, text("%s.weight", other), BF16, SHAPE(4, 4));
        write_model(source, "src");
        expect_success(REQUANT(QUANTIZE("--skip", text("re:\\Q%s\\E", kept))));
        struct model *output = read_output("out");
        cr_assert(is_ignored(output, kept), "%s", kept);
        cr_assert_not(is_ignored(output, other), "%s", other);
    }
}

/* Has bash run the line that starts with `program`, with a stand-in that lists its words. */
static const char *words_of(const char *shown, const char *program)
{
    const char *line = strstr(shown, text("  %s ", program));

    cr_assert_not_null(line, "%s", shown);
    write_text("text.txt", "");
    write_text("script", text("%s() { printf '<%%s>' \"$@\" >words; }\n%.*s\n", program,
                              (int)strcspn(line, "\n"), line));
    cr_assert_eq(system("bash script"), 0); // NOLINT(cert-env33-c)
    cr_assert_not(exists("mark"));
    return read_file("words").data;
}

Test(names, are_one_word_in_suggested_commands)
{
    write_model(LLAMA(0), ODD);
    struct run *run = expect_success(REQUANT(LIST("fit", ODD, "--device", "310P")));
    expect_text(words_of(run->out, "requant"), "<convert><" ODD "><" ODD "-fp16>");

    run = expect_success(REQUANT(LIST("convert", ODD, ODD "2")));
    expect_text(words_of(run->out, "vllm"), "<serve><" ODD "2>");

    run = EXPECT_REFUSAL(REQUANT(LIST("eval", ODD)), "input_ids");
    expect_text(words_of(run->err, "python"), "><" ODD ">");
}

Test(names, in_an_earlier_runs_record_remove_nothing_outside)
{
    write_model(LLAMA(0), "src");
    write_text("kept/file", "mine");
    write_text("out/old", "copied");
    make_link("out/link", "../kept");
    write_text("out/.requant/run.json",
               requoted("{'copies':{'old':'','../kept/file':'','link/file':'','./link//file':'',"
                        "'.requant/../../kept/file':''}}"));
    expect_success(REQUANT(CONVERT("--force")));
    cr_assert_not(exists("out/old"));
    cr_assert_str_eq(read_file("kept/file").data, "mine");
}

Test(names, a_linked_run_folder_is_refused)
{
    write_model(LLAMA(0), "src");
    write_text("kept/file", "mine");
    make_link("out/.requant", "../kept");
    const char *before = fingerprint("kept");
    EXPECT_REFUSAL(REQUANT(CONVERT("--force")), "through a link");
    expect_fingerprint("kept", before);
}

/* The links are planted in a stopped run, whose files the next one would keep. */
Test(names, links_in_the_run_folder_are_never_written_through)
{
    static const char *const cases[] = { "lock",
                                         "run.json",
                                         "00001.receipt",
                                         "best.work",
                                         STATISTICS,
                                         STATISTICS ".partial",
                                         STATISTICS ".resume" };

    EACH (name, cases) {
        const char *path = text("out/.requant/%s", *name);
        start_case(*name);
        write_inputs(LLAMA(.layers = 1));
        REQUANT(SMOOTH("--method", "best"), .fault = "pwrite:3:kill");
        cr_assert(exists("out/.requant/run.json") && !exists("out/config.json"));
        write_text("kept", "mine");
        remove(path);
        make_link(path, "../../kept");
        cr_assert_leq(REQUANT(SMOOTH("--method", "best"))->status, 2);
        cr_assert_str_eq(read_file("kept").data, "mine", "%s", *name);
    }
}
