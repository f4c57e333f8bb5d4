/* The header of a safetensors file. */
#include <string.h>

#include "tests/support/expect.h"

#define ENTRY(name, dtype, shape, range) \
    "'" name "':{'dtype':'" dtype "','shape':[" shape "],'data_offsets':[" range "]}"
#define A ENTRY("a", "BF16", "2", "0,4")

SUITE(headers);

enum { MUTATIONS = 250 };

Test(headers, malformed_ones_are_refused)
{
    static const struct {
        const char *header;
        size_t data_size;
        const char *phrase;
    } cases[] = {
        { "{" A "," ENTRY("a", "BF16", "2", "4,8") "}", 8, "duplicate tensor a" },
        { "{" A "," ENTRY("b", "BF16", "2", "2,6") "}", 6, "overlaps" },
        { "{" A "," ENTRY("b", "BF16", "2", "6,10") "}", 10, "gap" },
        { "{" A "}", 9, "5 extra bytes follow the last tensor; fetch the file again if" },
        { "{" ENTRY("a", "BF17", "2", "0,4") "}", 4, "unknown dtype" },
        { "{" ENTRY("a", "F3", "8", "0,3") "}", 3, "save it in BF16" },
        { "{" ENTRY("a", "BF16", "3", "0,4") "}", 4, "disagree" },
        { "{" ENTRY("a", "BF16", "2", "4,0") "}", 4, "not a range" },
        { "{" ENTRY("a", "BF16", "2", "0,4,8") "}", 4, "not a range" },
        { "{" ENTRY("a", "BF16", "2", "0,99999999999999999999") "}", 4, "not a range" },
        { "{" ENTRY("a", "BF16", "2.0", "0,4") "}", 4, "shape" },
        { "{" ENTRY("a", "BF16", "-2", "0,4") "}", 4, "shape" },
        { "{" ENTRY("a", "U8", "4294967296,4294967296", "0,0") "}", 0, "shape" },
        { "{" ENTRY("a", "U8", "1,1,1,1,1,1,1,1,1", "0,1") "}", 1, "shape" },
        { "{" ENTRY("a\\u0000b", "U8", "1", "0,1") "}", 1, "NUL" },
        { "{" ENTRY("\xff", "U8", "1", "0,1") "}", 1, "not UTF-8" },
        { "{'a':null}", 0, "tensor a" },
        { "{" A ",}", 4, "bad JSON" },
        { "{" A "}x", 4, "bad JSON" },
        { "[]", 0, "bad JSON" },
        { "{}", 0, "no tensors" },
    };

    EACH (item, cases) {
        start_case(item->header);
        write_raw_shard("src", requoted(item->header), item->data_size);
        EXPECT_EARLY_REFUSAL(CONVERT(), "src: ", item->phrase);
    }
}

Test(headers, unusual_valid_ones_are_read)
{
    static const char *const cases[] = {
        " \n{ " A " , " ENTRY("b", "BF16", "", "4,6") " }  ",
        "{" ENTRY("b", "BF16", "1", "4,6") "," A ",'__metadata__':null}",
        "{'__metadata__':{'format':'np'}," A "," ENTRY("\\u0062", "BF16", "1,1", "4,6") "}",
        "{" A "," ENTRY("none", "F16", "3,0", "4,4") "," ENTRY("b", "BF16", "1", "4,6") "}",
        "{" A ",'b':{'extra':[{}],'data_offsets':[4,6],'shape':[1],'dtype':'BF16'}}",
    };

    EACH (header, cases) {
        start_case(*header);
        write_raw_shard("src", requoted(*header), 6);
        expect_success(REQUANT(CONVERT()));
        cr_assert_eq(element_count(get_tensor(read_output("out"), "b")->shape), 1);
    }
}

Test(headers, a_file_cut_anywhere_is_refused)
{
    write_raw_shard("src", requoted("{" A "}"), 4);
    for (size_t size = file_size("src"); size-- > 0;) {
        resize_file("src", size);
        EXPECT_EARLY_REFUSAL(CONVERT(), size ? "src: truncated" : "src: the file is empty");
    }
}

Test(headers, another_file_format)
{
    write_text("src", "GGUF\3 and so on, for a while");
    EXPECT_EARLY_REFUSAL(CONVERT(), "not a safetensors file");
}

Test(headers, names_cannot_drive_the_terminal)
{
    write_raw_shard("src", requoted("{" ENTRY("a\\u001b[2J", "?", "1", "0,1") "}"), 1);
    expect_no_text(EXPECT_REFUSAL(REQUANT(CONVERT()), "a\\x1b[2J")->err, "\033");
}

static void mutate(struct bytes file, size_t header_end, uint64_t *seed)
{
    static const char likely[] = "0123456789-.e,:[]{}\"\\ _";
    char *at = file.data + random_below(seed, header_end);

    switch (random_below(seed, 4)) {
    case 0:
        *at = (char)random_bits(seed);
        break;
    case 1:
        *at = likely[random_below(seed, sizeof likely)];
        break;
    case 2: /* a letter of a name or a dtype, which leaves the JSON whole */
        at += strcspn(at, "abcdefghijklmnopqrstuvwxyzBEFM");
        *at = (char)(*at + 1);
        break;
    default:
        at += strcspn(at, "0123456789");
        *at = (char)('0' + random_below(seed, 10));
    }
}

Test(headers, mutated_ones_give_a_sound_output_or_a_refusal)
{
    struct model *source = new_model(NULL);
    uint64_t seed = 1;
    int refused = 0;

    add_encoded(source, "layers.10.up_proj.weight", BLOCK_FP8, SHAPE(130, 20));
    add_encoded(source, "layers.10.experts.gate_up_proj", BLOCK_FP8, SHAPE(2, 8, 6));
    add_random(source, "layers.10.experts.down_proj", F16, SHAPE(2, 6, 4));
    add_random(source, "layers.10.norm.weight", BF16, SHAPE(20));
    write_model(source, "whole");
    struct bytes whole = read_file("whole/model.safetensors");

    for (int i = 0; i < MUTATIONS; i++) {
        struct bytes file = { memcpy(zeroed(whole.size), whole.data, whole.size), whole.size };
        start_case(text("mutation %d", i));
        mutate(file, 8 + load_code(I64, whole.data, 0), &seed);
        write_file("src", file.data, file.size);
        struct run *run = REQUANT(i % 2 ? CONVERT() : QUANTIZE());
        if (run->status == 0) {
            read_output("out");
            continue;
        }
        EXPECT_REFUSAL(run, "requant: error: src");
        expect_unfinished("out");
        refused++;
    }
    cr_assert(refused > MUTATIONS / 2 && refused < MUTATIONS, "%d were refused", refused);
}
