/* Input past the limits of docs/commands.md and docs/text.md is refused, in little memory. */
#include <stdio.h>
#include <string.h>

#include "tests/support/calibration.h"

SUITE(limits);

#define SHARD "src/model.safetensors"
#define CONFIG "src/config.json"
#define TOKENIZER "src/tokenizer.json"
#define DESCRIPTION "src/quant_model_description.json"
#define EMPTY_TENSOR "{'dtype':'U8','shape':[0],'data_offsets':[0,0]}"

/* `middle` is written `count` times, with its number in place of any '#'. */
struct repetition {
    const char *start, *middle, *end;
    size_t count;
};

static char *repeated(struct repetition parts)
{
    const char *middle = requoted(parts.middle), *mark = strchr(middle, '#');
    char *bytes;
    size_t size;
    FILE *out = open_memstream(&bytes, &size);

    fputs(requoted(parts.start), out);
    for (size_t i = 0; i < parts.count; i++)
        if (mark)
            fprintf(out, "%.*s%zu%s", (int)(mark - middle), middle, i, mark + 1);
        else
            fputs(middle, out);
    fputs(requoted(parts.end), out);
    require(fclose(out) == 0, "a stream in memory");
    return bytes;
}

#define REPEATED(...) repeated((struct repetition){ __VA_ARGS__ })

static void expect_lean_refusal(const char *const *words, const char *phrase)
{
    struct run *run = EXPECT_REFUSAL(REQUANT(words, .measures_memory = true), phrase);

    cr_assert(IS_SANITIZED || run->peak_memory < 512 * MIB, "%s: %zu", run->command,
              run->peak_memory);
    cr_assert_not(exists("out"));
}

Test(limits, json_files)
{
    static const struct {
        const char *path, *phrase;
        struct repetition contents;
    } cases[] = {
        { CONFIG, "limit of 8.00 MiB", { "{'a':[", "'abcde',", "0]}", MIB } },
        { CONFIG, "limit of 200000 objects", { "{'a':[", "{},", "0]}", 2 * MIB } },
        { CONFIG, "too deep", { "{'a':", "[", "", 64 } },
        { "src/" INDEX_NAME,
          "limit of 10000 shards",
          { "{'weight_map':{", "'a':'#',", "'b':'c'}}", 10001 } },
        { "src/" INDEX_NAME, "limit of 4.00 KiB", { "{'weight_map':{'", "a", "':'b'}}", 4097 } },
        { DESCRIPTION,
          "settings are over the limit",
          { "{", "'#':[[],[],[]],", "'a':0}", 100000 } },
        { IDS, "limit of 200000 objects", { "[", "{},", "0]", 4 * MIB } },
    };

    EACH (item, cases) {
        start_case(item->phrase);
        write_inputs(LLAMA(0));
        write_text(item->path, repeated(item->contents));
        expect_lean_refusal(SMOOTH(), item->phrase);
    }
}

Test(limits, brackets_in_strings_do_not_count)
{
    struct model *source = LLAMA(0);

    json_object_object_add(source->config, "note",
                           json_object_new_string(REPEATED("\\'", "[{", "", 200000)));
    check_convert(source);
}

Test(limits, huge_files_are_not_read)
{
    static const char *const paths[] = { CONFIG, "src/" INDEX_NAME, DESCRIPTION };

    EACH (path, paths) {
        start_case(*path);
        write_model(LLAMA(0), "src");
        write_text(*path, "{");
        resize_file(*path, 4 * GIB);
        expect_lean_refusal(CONVERT(), "limit of 256 MiB");
    }
    start_case("header");
    write_file(SHARD, &(uint64_t){ 100000001 }, sizeof(uint64_t));
    resize_file(SHARD, 4 * GIB);
    expect_lean_refusal(CONVERT(), "header too large");
}

Test(limits, too_many_tensors)
{
    skip_if_sanitized();
    write_raw_shard("src/0.safetensors",
                    REPEATED("{", "'#':" EMPTY_TENSOR ",", "'a':" EMPTY_TENSOR "}", 500000), 0);
    for (int i = 1; i < 4; i++)
        make_link(text("src/%d.safetensors", i), "0.safetensors");
    expect_lean_refusal(CONVERT(), "limit of 2000000 tensors");
}

Test(limits, too_many_bytes_of_headers)
{
    write_raw_shard("src/0.safetensors", text("%-*s", 16 << 20, "{}"), 0);
    for (int i = 1; i < 17; i++)
        make_link(text("src/%d.safetensors", i), "0.safetensors");
    expect_lean_refusal(CONVERT(), "limit of 256 MiB in all");
}

Test(limits, too_many_fused_experts)
{
    struct model *source = new_model(NULL);

    skip_if_sanitized();
    for (int i = 0; i < 11; i++) {
        add_hole(source, text("%d.experts.gate_up_proj", i), BF16, SHAPE(65536, 2, 1));
        add_hole(source, text("%d.experts.down_proj", i), BF16, SHAPE(65536, 1, 1));
    }
    write_model(source, "src");
    expect_lean_refusal(QUANTIZE(), "limit of 2000000 tensors");
}

Test(limits, sizes_of_a_model)
{
    static const char *const cases[][2] = {
        { "/num_hidden_layers", "4096" },
        { "/hidden_size", "524288" },
        { "/vocab_size", "16777216" },
    };

    EACH (item, cases) {
        struct model *source = LLAMA(0);
        start_case((*item)[0]);
        set_config(source, (*item)[0], text("%s0", (*item)[1]));
        write_inputs(source);
        const char *range = text("from 1 to %s", (*item)[1]);
        expect_lean_refusal(SMOOTH(), range);
        expect_lean_refusal(LIST("fit", CONFIG, "--device", "910B"), range);
    }
}

#define TOKENIZER_START "{'model':{'vocab':{'a':0}},"
#define NORMALIZERS TOKENIZER_START "'normalizer':{'type':'Sequence','normalizers':["
#define PRE_TOKENIZERS TOKENIZER_START "'pre_tokenizer':{'type':'Sequence','pretokenizers':["

Test(limits, tokenizers_that_would_never_finish)
{
    static const struct {
        const char *phrase;
        struct repetition contents;
    } cases[] = {
        { "limit of 256", { NORMALIZERS, "{'type':'NFC'},", "null]}}", 257 } },
        { "limit of 16 times",
          { NORMALIZERS, "{'type':'Replace','pattern':{'String':'a'},'content':'aa'},", "null]}}",
            40 } },
        { "limit of 16 times",
          { PRE_TOKENIZERS, "{'type':'ByteLevel','use_regex':false},", "null]}}", 40 } },
        { "too costly",
          { PRE_TOKENIZERS, "{'type':'Split','behavior':'Isolated','pattern':{'Regex':'(a|aa)+$'}}",
            "]}}", 1 } },
    };

    EACH (item, cases) {
        start_case(item->phrase);
        write_inputs(LLAMA(0));
        write_text(TOKENIZER, repeated(item->contents));
        write_text(IDS, REPEATED("'", "a", " b'", 100));
        expect_lean_refusal(SMOOTH(), item->phrase);
    }
}
