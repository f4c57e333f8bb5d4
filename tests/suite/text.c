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

static void shell(const char *command)
{
    cr_assert_eq(system(command), 0, "%s", command); // NOLINT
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
        { "ids.jsonl", "{'text':'','input_ids':[97,98,99]}\n[100,10,102]\n" },
        { "padded.jsonl", "{'input_ids':[0,97,98,99],'attention_mask':[0,1,1,1]}\n'd\\nf'" },
        { "a.json", "[\n  {'],\\'\\\\': 0, 'text': 'abc'},\n  'd\\nf'\n]\n" },
        { "batches.json", "[['abc','d\\nf']]" },
        { "ids.json", "[[97,98,99],[100,10,102]]" },
        { "indented.jsonl", "{\r\n  'text': 'abc'\r\n}\r\n{\n  'text':\n'd\\nf'\n}" },
        { "array.jsonl", "[\n  {'text': 'abc'},\n  'd\\nf'\n]\n" },
        { "line.jsonl", "[{'text':'abc'},{'content':'d\\nf'}]" },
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
        shell(text("gzip -k %s", name));
        expect_samples(load(text("%s.gz", name), 2, 3), LIST("abc", "d\nf"));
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
        { "a.json", "['ab',\n]", "line 2): bad JSON: a comma with no record", "remove it" },
        { "a.jsonl", "{'text':'ab', }", "line 1: bad JSON: a comma after the last", "remove it" },
        { "a.jsonl", "'ab'\n# more\n'cd'", "line 2: bad JSON: a comment", "remove it" },
        { "a.jsonl", "```json\n'ab'\n```", "line 1: bad JSON: a Markdown fence", "remove it" },
        { "a.json", "['ab',\n'cd'", "record 2 (line 2)", "ends inside the array" },
        { "a.json", "['ab']\n['cd']", "line 2", "name the file .jsonl" },
        { "a.jsonl", "{'title':'ab'}", "line 1: no text in {\"title\"", "\"prompt\"" },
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

Test(text_input, ndjson_is_records)
{
    write_text(
        "a.ndjson",
        requoted("{'messages': [{'role': 'user', 'content': ['ab', {'text': 'c'}]}]}\n'de'\n"));
    expect_samples(load("a.ndjson", 2, 8), LIST("abc\n", "de"));
}

Test(text_input, gzip_is_read_in_every_member_and_checked)
{
    write_text("a", requoted(text("{'text':'ab'}%200000s\n", "")));
    write_text("b", requoted("{'text':'cd'}\n"));
    shell("gzip -c a b >a.jsonl.gz && cp a.jsonl.gz unnamed && cp a.jsonl.gz cut.jsonl.gz");
    expect_samples(load("a.jsonl.gz", 3, 8), LIST("ab", "cd"));
    expect_samples(load("unnamed", 3, 8), LIST("ab", "cd"));
    resize_file("cut.jsonl.gz", file_size("a.jsonl.gz") - 1);
    EXPECT_REFUSAL(load("cut.jsonl.gz", 3, 8), "cut.jsonl.gz", "cut short");
    flip_byte("a.jsonl.gz", file_size("a.jsonl.gz") - 8); /* the CRC */
    EXPECT_REFUSAL(load("a.jsonl.gz", 3, 8), "a.jsonl.gz", "cannot decompress");
}

Test(text_input, tables_and_archives_are_refused_with_the_way_out)
{
    static const char *const cases[][3] = {
        { "PAR1\x15\x04", "Parquet", "ParquetFile" },
        { "\xff\xff\xff\xff\x78", "Arrow", "open_stream" },
        { "ARROW1", "Arrow", "to_pylist())' data/a >a.jsonl" },
        { "PK\3\4", "zip", "unpack it" },
        { "BZh91AY&SY", "bzip2", "unpack it" },
        { "\3757zXZ", "xz", "unpack it" },
    };

    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_text("data/a", cases[i][0]);
        EXPECT_REFUSAL(load("data/a", 1, 2), cases[i][1], cases[i][2]);
    }
    shell("tar czf a.tgz data");
    EXPECT_REFUSAL(load("a.tgz", 1, 2), "a tar archive", "unpack it");
}

Test(text_input, records_are_found_under_any_name)
{
    static const char *const contents[] = {
        "{'text':'ab'}\n\n{'text':'cd'}\n", "[97,98]\n[99,100]\n",
        "[{'text':'ab'},\n{'text':'cd'}]",  "[\n  'ab',\n  'cd'\n]\n",
        "{\n  'text': 'ab'\n}\n'cd'\n",
    };

    for (size_t i = 0; i < sizeof contents / sizeof *contents; i++) {
        start_case(contents[i]);
        write_text("xaa", requoted(contents[i]));
        EXPECT_REMARK(expect_samples(load("xaa", 2, 8), LIST("ab", "cd")), "xaa: holds JSON");
    }
}

/* The tokenizer drops all but letters and white space. */
Test(text_input, prose_stays_prose_and_doubt_is_told)
{
    static const char *const prose[] = { "[1] ab\ncd", "[1]\n ab\ncd", "' ab'\ncd", "{ ab}\ncd" };
    static const char *const doubtful[] = { "'ab'\n'cd'", "{'ab':1}\n{'cd':2}",
                                            "ab'}\n{'text':'cd'}" };

    for (size_t i = 0; i < sizeof prose / sizeof *prose; i++) {
        write_text("a.txt", requoted(prose[i]));
        struct run *run = expect_success(load("a.txt", 1, 99));
        expect_text(run->out, "32,97,98,10,99,100]");
        cr_assert_str_empty(run->err, "%s", prose[i]);
    }
    for (size_t i = 0; i < sizeof doubtful / sizeof *doubtful; i++) {
        write_text("a.txt", requoted(doubtful[i]));
        EXPECT_REMARK(expect_samples(load("a.txt", 1, 3), LIST("ab\n")), "warning",
                      "read as plain text", "name it .jsonl");
    }
}

Test(text_input, records_with_no_text_are_skipped)
{
    write_text("a.jsonl", requoted("{'text':null,'answer':'no'}\nnull\n{'text':NaN}\n"
                                   "{'conversations':[]}\n{'instruction':'','output':null}\n"
                                   "[null,'ab']\n"));
    EXPECT_REMARK(expect_samples(load("a.jsonl", 2, 8), LIST("ab")), "skipped 6", "used: answer");
}

/* With an id for each ASCII character, and for the token that selects the chat's markers. */
static void write_chat_tokenizer(const char *opener)
{
    const char *vocab = "'\\u0001':1,'\\u0000':0";

    for (int code = 2; code < 128; code++)
        vocab = text("%s,'\\u%04x':%d", vocab, code, code);
    write_text("src/tokenizer.json", requoted(text("{'added_tokens':[{'content':'%s','id':128}],"
                                                   "'model':{'vocab':{%s},'merges':[]}}",
                                                   opener, vocab)));
}

/* `record` must give the ids of the text `spelled`, and name the `unused` fields, if any. */
static void expect_spelling(const char *record, const char *spelled, const char *unused)
{
    name_case(record);
    write_text("a.jsonl", requoted(record));
    write_text("b.jsonl", json_object_to_json_string(json_object_new_string(requoted(spelled))));
    struct run *found = expect_success(print_tokens("evaluation src a.jsonl 1 999 129"));
    struct run *wanted = expect_success(print_tokens("evaluation src b.jsonl 1 999 129"));
    cr_assert_str_eq(found->out, wanted->out, "%s", record);
    cr_assert_str_eq(
        found->err,
        unused ? text("note: a.jsonl: the text in these fields is not used: %s\n", unused) : "",
        "%s: %s", record, found->err);
}

#define TURN(role, content) "<|im_start|>" role "\n" content "<|im_end|>\n"
#define EXCHANGE TURN("user", "Q") TURN("assistant", "A")
#define ASKED "{'role':'user','content':'Q'}"
#define ANSWERED "{'role':'assistant','content':'A'}"

Test(text_input, the_usual_layouts_are_read)
{
    static const char *const cases[][3] = {
        { "{'conversations':[{'from':'human','value':'Q'},{'from':'gpt','value':'A'}]}", EXCHANGE },
        { "{'conversation':[" ASKED "," ANSWERED "],'system':'S'}", TURN("system", "S") EXCHANGE },
        { "{'conversation':[{'human':'Q','assistant':'A'}]}", EXCHANGE },
        { "{'conversations':['Q','A']}", EXCHANGE },
        { "{'messages':'[{\\'role\\':\\'user\\',\\'content\\':\\'Q\\'}]'}", TURN("user", "Q") },
        { "{'custom_id':'1','body':{'messages':[" ASKED "]}}", TURN("user", "Q"), "custom_id" },
        { "{'instruction':'Q','input':'','output':'A'}", EXCHANGE },
        { "{'instruction':'I','input':'X','output':'O','system':'S','history':[['Q','A']]}",
          TURN("system", "S") EXCHANGE TURN("user", "I\nX") TURN("assistant", "O") },
        { "{'instruction':'Q','context':'C','response':'A','category':'qa'}",
          TURN("user", "Q\nC") TURN("assistant", "A"), "category" },
        { "{'question':'Q','answer':'A'}", EXCHANGE },
        { "{'question':'Q?','choices':['A','B'],'answer':1}", "Q?", "choices" },
        { "{'problem':'Q','solution':'A','answer':'7'}", EXCHANGE, "answer" },
        { "{'input':'Q','reasoning_content':'R','output':'A'}",
          TURN("user", "Q") TURN("assistant", "<think>\nR\n</think>\n\nA") },
        { "{'prompt':'Q','response':'A'}", EXCHANGE },
        { "{'prompt':'It is','completion':' so.'}", "It is so." },
        { "{'prompt':'','completion':'So.'}", "So." },
        { "{'prompt':[" ASKED "],'completion':[" ANSWERED "]}", EXCHANGE },
        { "{'chosen':'Yes.','rejected':'No.'}", "Yes.", "rejected" },
        { "{'question':'Q','chosen':'A','rejected':'B'}", EXCHANGE, "rejected" },
        { "{'prompt':'Q','chosen':[" ASKED "," ANSWERED "],'rejected':[" ASKED "]}", EXCHANGE,
          "prompt, rejected" },
        { "{'conversations':[{'from':'human','value':'Q'}],'chosen':{'from':'gpt','value':'A'}}",
          EXCHANGE },
        { "{'messages':[" ASKED "," ANSWERED "],'chosen':[" ASKED "," ANSWERED "]}", EXCHANGE,
          "chosen" },
        { "{'text':'Text.','prompt':'Q','meta':{'url':'u'},'score':0.5}", "Text.", "prompt, meta" },
        { "{'inputs_pretokenized':'Ask.','targets_pretokenized':['C']}", "Ask.",
          "targets_pretokenized" },
        { "[{'role':'user','name':'N','content':[{'type':'text','text':'Q'},"
          "{'type':'image_url','image_url':{'url':'u'}}]}]",
          TURN("user", "Q"), "name, content.image_url" },
        { "[{'role':'tool','content':'T'}]", TURN("tool", "T") },
    };

    write_chat_tokenizer("<|im_start|>");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        expect_spelling(cases[i][0], cases[i][1], cases[i][2]);
}

Test(text_input, unused_fields_are_named_once)
{
    write_text("a.jsonl", requoted("{'text':'ab','id':'x'}\n{'text':'cd','id':'y','d':['z']}"));
    EXPECT_REMARK(load("a.jsonl", 2, 8), "not used: id, d\n");
}

/* The markers are those of the chat templates of Qwen3, Llama 3.1 and DeepSeek-V3.1. */
Test(text_input, reasoning_and_tools_are_spelled_as_templates_do)
{
    static const char *const records[] = {
        "{'tools':[{'name':'f'}],'messages':[" ASKED ",{'role':'assistant','content':null,"
        "'reasoning_content':'R','tool_calls':[{'id':'c','type':'function','function':"
        "{'name':'f','arguments':'{\\'x\\':1}'}}]},{'role':'tool','tool_call_id':'c','content':'T'}"
        "]}",
        "{'tools':[{'name':'f'}],'messages':[" ASKED ",{'role':'assistant','content':["
        "{'type':'thinking','thinking':'R'},{'type':'tool_use','name':'f','input':{'x':1}}]},"
        "{'role':'tool','content':[{'type':'tool_result','content':'T'}]}]}",
        "{'tools':'[{\\'name\\':\\'f\\'}]','conversations':[{'from':'human','value':'Q'},"
        "{'from':'function_call','reasoning':'R','value':'{\\'name\\':\\'f\\',\\'arguments\\':"
        "{\\'x\\':1}}'},{'from':'observation','value':'T'}]}",
    };
    static const char *const spellings[][2] = {
        { "<|im_start|>",
          "<|im_start|>system\n<tools>\n[{'name':'f'}]\n</tools><|im_end|>\n"
          "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\nR\n</think>\n\n"
          "<tool_call>\n{'name': 'f', 'arguments': {'x':1}}\n</tool_call><|im_end|>\n"
          "<|im_start|>user\n<tool_response>\nT\n</tool_response><|im_end|>\n" },
        { "<|start_header_id|>",
          "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
          "<tools>\n[{'name':'f'}]\n</tools><|eot_id|>"
          "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
          "<|start_header_id|>assistant<|end_header_id|>\n\n<think>\nR\n</think>\n\n"
          "{'name': 'f', 'parameters': {'x':1}}<|eot_id|>"
          "<|start_header_id|>ipython<|end_header_id|>\n\nT<|eot_id|>" },
        { "<｜User｜>",
          "<｜begin▁of▁sentence｜><tools>\n[{'name':'f'}]\n</tools><｜User｜>Q<｜Assistant｜>"
          "<think>\nR\n</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>"
          "{'x':1}<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
          "<｜tool▁output▁begin｜>T<｜tool▁output▁end｜>" },
        { "<none>", "<tools>\n[{'name':'f'}]\n</tools>\nQ\n<think>\nR\n</think>\n\n"
                    "{'name': 'f', 'arguments': {'x':1}}\nT\n" },
    };

    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        write_chat_tokenizer(spellings[i][0]);
        for (size_t j = 0; j < sizeof records / sizeof *records; j++)
            expect_spelling(records[j], spellings[i][1], NULL);
    }
}

static char *repeated(const char *piece, size_t count)
{
    char *all = zeroed(strlen(piece) * count + 1), *end = all;

    while (count--)
        end = stpcpy(end, piece);
    return all;
}

Test(text_input, a_huge_record_of_ids_takes_little_memory)
{
    skip_if_sanitized();
    write_text("a.jsonl", text("{\"input_ids\":[%s99]}", repeated("97,98,", 1500000)));
    shell(text("ulimit -d 65536 && '%s' evaluation - a.jsonl 1 3 128 >out "
               "2>err",
               PRINT_TOKENS_PATH));
    cr_assert_str_eq(read_file("out").data, "[]\n[97,98,97]\n");
}

Test(text_input, ids_after_long_padding_are_kept)
{
    const char *padding = repeated("0,", 100000);

    write_text("a.jsonl", text("{\"input_ids\":[%s%s97],\"attention_mask\":[%s%s1]}", padding,
                               repeated("97,", 50000), padding, repeated("1,", 50000)));
    struct run *run = EXPECT_REMARK(load("a.jsonl", 1, 32768), "cut 1 of 1");
    cr_assert_str_eq(run->out, text("[]\n[%s97]\n", repeated("97,", 32767)));
}
