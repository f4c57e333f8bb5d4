/* Text input, seen through print-tokens. The tokenizer here gives each ASCII letter its code, so
 * that a sample can be read back as text. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <zstd.h>

#include "tests/support/run.h"

SUITE(text_input);

static void write_tokenizer(const char *parts, const char *options)
{
    const char *vocab = "'\\n':10,' ':32,'\\r':13";

    for (int letter = 'a'; letter <= 'z'; letter++)
        vocab = text("%s,'%c':%d", vocab, letter, letter);
    write_text("src/tokenizer.json",
               requoted(text("{%s'model':{%s'vocab':{%s},'merges':[]}}", parts, options, vocab)));
}

static struct run *print_tokens(const char *words)
{
    struct run *run = zeroed(sizeof *run);

    run->command = text("%s: %s", current_case(), words);
    int status = system(text("'%s' %s >out 2>err", PRINT_TOKENS_PATH, words)); // NOLINT
    run->status = WEXITSTATUS(status);
    run->out = read_file("out").data;
    run->err = read_file("err").data;
    return run;
}

static struct run *load(const char *path, unsigned count, unsigned length)
{
    if (!exists("src"))
        write_tokenizer("", "");
    return print_tokens(text("evaluation src %s %u %u 128", path, count, length));
}

static struct run *expect_samples(struct run *run, const char *const *samples)
{
    const char *wanted = "[]\n";

    for (; *samples; samples++)
        for (const char *at = *samples; *at; at++)
            wanted = text("%s%s%d%s", wanted, at == *samples ? "[" : ",", *at, at[1] ? "" : "]\n");
    cr_assert_str_eq(expect_success(run)->out, wanted, "%s gave:\n%s", run->command, run->out);
    return run;
}

static struct bytes compressed(const char *content)
{
    size_t room = ZSTD_compressBound(strlen(content));
    char *data = zeroed(room);

    return (struct bytes){ data, ZSTD_compress(data, room, content, strlen(content), 1) };
}

Test(text_input, every_form_gives_the_same_samples)
{
    static const char *const forms[][2] = {
        { "a.txt", "abcd\nf" },
        { "windows.txt", "\xef\xbb\xbf\x61\x62\x63\x64\r\nf" },
        { "a.jsonl", "'abc'\n{'text':'d\\nf'}" },
        { "A.JSONL", "\xef\xbb\xbf\r\n{'prompt':'abc'}\r\n \r\n{'text':'d\\nf'}\r\n\r\n" },
        { "keys.jsonl", "{'id':0,'inputs_pretokenized':'abc'}\n{'text':null,'prompt':'d\\nf'}\n" },
        { "ids.jsonl", "{'text':'no','input_ids':[97,98,99]}\n[100,10,102]\n" },
        { "padded.jsonl", "{'input_ids':[0,97,98,99],'attention_mask':[0,1,1,1]}\n'd\\nf'" },
        { "a.json", "[\n  {'note': '],\\'\\\\', 'text': 'abc'},\n  'd\\nf'\n]\n" },
        { "batches.json", "[['abc','d\\nf']]" },
        { "ids.json", "[[97,98,99],[100,10,102]]" },
        { "lines.json", "{'text':'abc'}\n{'text':'d\\nf'}\n" },
    };

    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++) {
        const char *name = forms[i][0], *content = requoted(forms[i][1]);
        struct bytes packed = compressed(content);
        start_case(name);
        write_text(name, content);
        write_file(text("%s.zst", name), packed.data, packed.size);
        cr_assert_str_empty(expect_samples(load(name, 2, 3), LIST("abc", "d\nf"))->err);
        expect_samples(load(text("%s.zst", name), 2, 3), LIST("abc", "d\nf"));
        expect_samples(load(name, 1, 3), LIST("abc"));
    }
}

Test(text_input, a_short_window_counts_only_alone)
{
    write_text("a.txt", "abcdefg");
    EXPECT_REMARK(expect_samples(load("a.txt", 5, 3), LIST("abc", "def")), "only 2 of the 5");
    expect_samples(load("a.txt", 5, 8), LIST("abcdefg"));
}

Test(text_input, cut_and_skipped_records_are_counted)
{
    write_text("a.json", requoted("['abcd','','efg','h','ijklm']"));
    EXPECT_REMARK(expect_samples(load("a.json", 3, 3), LIST("abc", "efg", "ijk")),
                  "cut 2 of 3 samples to 3 tokens", "skipped 2");
}

Test(text_input, only_the_start_of_a_large_file_is_read)
{
    char *letters = memset(zeroed(MIB + 1), 'a', MIB);

    write_text("a.txt", letters);
    write_text("a.json", text("[\"%s\",", letters));
    /* The rest is NUL, which would be refused. */
    resize_file("a.txt", 8 * GIB);
    resize_file("a.json", 8 * GIB);
    expect_samples(load("a.txt", 2, 2), LIST("aa", "aa"));
    expect_samples(load("a.json", 1, 2), LIST("aa"));
    EXPECT_REFUSAL(load("a.json", 2, 2), "record 2", "over the limit of 16");
}

Test(text_input, bad_text_is_refused_with_place_and_cause)
{
    static const char *const cases[][4] = {
        { "a.txt", "", "is empty", "give a file with text" },
        { "a.txt", "\xef\xbb\xbf\r\n \n", "is empty", "give a file with text" },
        { "a.json", "[ ]", "is empty", "give a file with text" },
        { "a.txt", "a", "at least 2 tokens", "more text" },
        { "a.jsonl", "'a'\n''\n", "at least 2 tokens", "more text" },
        { "a.txt", "ab\ncd\n\xd6\xd0\xce\xc4", "line 3 is not UTF-8", "iconv" },
        { "a.jsonl", "'ab'\n\n'\xed\xa0\x80'", "line 3 is not UTF-8", "iconv" },
        { "a.jsonl", "'ab'\n\n{'text':'cd'\n", "line 3: bad JSON", "each line" },
        { "a.jsonl", "'ab' 'cd'\n", "line 1: bad JSON", "each line" },
        { "a.json", "['ab',\n\n'cd' 'ef']", "record 2 (line 3): bad JSON", "correct it" },
        { "a.json", "['ab',\n'cd'", "record 2 (line 2)", "ends inside the array" },
        { "a.json", "['ab']\n['cd']", "line 2", "name the file .jsonl" },
        { "a.jsonl", "{'question':'ab'}", "line 1: no text in {\"question\"", "\"prompt\"" },
        { "a.jsonl", "{'text':7}", "line 1: no text", "a record is a string" },
        { "a.jsonl", "{'messages':[{'from':'ab'}]}", "line 1: message 1", "\"role\"" },
        { "a.jsonl", "[1,2]\n[127,128]", "line 2: 128 is not", "from 0 to 127" },
        { "a.jsonl", "{'input_ids':[1,-100]}", "line 1: -100 is not", "this model's tokenizer" },
        { "a.jsonl", "{'input_ids':'1 2'}", "line 1: input_ids holds a", "array of numbers" },
        { "a.jsonl", "{'input_ids':['1']}", "line 1: input_ids holds a", "array of numbers" },
        { "a.txt.zst", "not compressed", "cannot decompress", "zstd" },
    };

    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        start_case(cases[i][1]);
        write_text(cases[i][0], requoted(cases[i][1]));
        EXPECT_REFUSAL(load(cases[i][0], 8, 8), cases[i][0], cases[i][2], cases[i][3]);
    }
}

Test(text_input, utf16_and_cut_archives_are_refused)
{
    struct bytes packed = compressed("abcdef");

    write_file("a.txt", "a\0b\0c\0", 6);
    EXPECT_REFUSAL(load("a.txt", 1, 2), "a.txt: line 1 is not UTF-8");
    write_file("a.txt.zst", packed.data, packed.size - 1);
    EXPECT_REFUSAL(load("a.txt.zst", 1, 2), "a.txt.zst", "cut short");
}

Test(text_input, calibration_wants_enough_tokens)
{
    write_tokenizer("", "");
    write_text("a.txt", memset(zeroed(2049), 'a', 2048));
    EXPECT_REFUSAL(print_tokens("calibration src a.txt 1 31 128"), "at least 32", "--seq-len");
    EXPECT_REMARK(print_tokens("calibration src a.txt 1 32 128"), "warning", "only 32 tokens");
    EXPECT_REMARK(print_tokens("calibration src a.txt 1 2047 128"), "warning", "under 2048");
    cr_assert_str_empty(expect_success(print_tokens("calibration src a.txt 1 2048 128"))->err);
}

Test(text_input, built_in_text_is_cut_without_remark)
{
    write_tokenizer("", "");
    cr_assert_str_empty(expect_success(print_tokens("calibration src - 200 32 128"))->err);
    EXPECT_REMARK(print_tokens("calibration src - 9999 512 128"), "of the 9999 samples");
}

Test(text_input, only_ready_ids_do_without_a_tokenizer)
{
    write_text("src/tiktoken.model", "");
    write_text("a.jsonl", "[97,98]");
    write_text("a.txt", "ab");
    expect_samples(load("a.jsonl", 1, 2), LIST("ab"));
    expect_samples(print_tokens("evaluation - a.jsonl 1 2 128"), LIST("ab"));
    EXPECT_REFUSAL(load("a.txt", 1, 2), "src/tokenizer.json: missing", "input_ids", "python -c");
    EXPECT_REFUSAL(print_tokens("evaluation - - 1 2 128"), "tokenizer.json", "model's folder");
}

Test(text_input, a_tokenizer_beyond_the_vocabulary_is_refused)
{
    write_tokenizer("", "");
    write_text("a.txt", "az");
    EXPECT_REFUSAL(print_tokens("evaluation src a.txt 1 2 122"), "tokenizer.json", "id 122");
}

#define SPLIT(regex) \
    "'pre_tokenizer':{'type':'Split','behavior':'Isolated','pattern':{'Regex':'" regex "'}},"

Test(text_input, unsupported_components_are_refused_by_name)
{
    static const char *const cases[][3] = {
        { "'normalizer':{'type':'Sequence','normalizers':[{'type':'Strip'}]},", "", "Strip" },
        { "'pre_tokenizer':{'type':'Whitespace'},", "", "pre-tokenizer Whitespace" },
        { "'post_processor':{'type':'BertProcessing'},", "", "BertProcessing" },
        { SPLIT("[a-z&&b]"), "", "&&b]" },
        { SPLIT("a{1,3}+"), "", "{1,3}+" },
        { SPLIT("\\\\p{Han}"), "", "\\p{Han}" },
        { SPLIT("(a"), "", "regex (a" },
        { "", "'type':'WordPiece',", "model WordPiece" },
        { "", "'vocab':[['a',0]],", "model Unigram" },
        { "", "'dropout':0.1,", "dropout" },
        { "", "'end_of_word_suffix':'</w>',", "end_of_word_suffix" },
        { "", "'merges':['a b'],", "bad merge: \"a b\"" },
        { "", "'vocab':{'a':-1},", "bad vocab entry: \"a\"" },
    };

    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        start_case(cases[i][2]);
        write_tokenizer(cases[i][0], cases[i][1]);
        EXPECT_REFUSAL(load("-", 1, 2), "src/tokenizer.json", cases[i][2]);
    }
}

Test(text_input, ndjson_is_records_and_archives_are_named)
{
    write_text(
        "a.ndjson",
        requoted("{'messages': [{'role': 'user', 'content': ['ab', {'text': 'c'}]}]}\n'de'\n"));
    expect_samples(load("a.ndjson", 2, 8), LIST("abc\n", "de"));
    write_text("a.jsonl.gz", "\x1f\x8b");
    cr_assert_neq(load("a.jsonl.gz", 2, 8)->status, 0);
    expect_text(read_file("err").data, "unpack it");
}
