/* Everything in a model folder besides the weights. */
#include "tests/support/expect.h"

SUITE(side_files);

static struct run *convert_with(const char *const *names)
{
    write_model(LLAMA(0), "src");
    for (; *names; names++)
        write_text(text("src/%s", *names), text("\xef\xbb\xbf%s\r\n", *names));
    return expect_success(REQUANT(CONVERT()));
}

Test(side_files, all_are_copied_byte_for_byte_and_listed)
{
    const char *const *names =
        LIST("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "modeling_new.py",
             "LICENSE", ".gitattributes", "说明 书.md", "figures/deep/a.png", "codec/config.json",
             "codec/model.safetensors");

    convert_with(names);
    read_output("out");
    for (; *names; names++) {
        cr_assert_str_eq(read_file(text("out/%s", *names)).data,
                         text("\xef\xbb\xbf%s\r\n", *names));
        expect_text(read_file("out/" MANIFEST_NAME).data, *names);
    }
}

Test(side_files, empty_and_long_ones)
{
    struct tensor *noise = add_random(new_model(NULL), "", I64, SHAPE(MIB / 2 + 1));

    write_text("src/__init__.py", "");
    write_file("src/tokenizer.model", noise->data, tensor_bytes(noise));
    check_convert(LLAMA(0));
    cr_assert_eq(file_size("out/__init__.py"), 0);
    cr_assert_eq(file_size("out/tokenizer.model"), tensor_bytes(noise));
    cr_assert_arr_eq(read_file("out/tokenizer.model").data, noise->data, tensor_bytes(noise));
}

Test(side_files, other_weights_are_left_out_and_mentioned)
{
    const char *const *names = LIST("consolidated.safetensors", "pytorch_model.bin", "model.gguf",
                                    "original/consolidated.00.pth", "stray.safetensors");
    struct run *run = convert_with(names);

    for (; *names; names++) {
        cr_assert(!exists(text("out/%s", *names)), "%s was copied", *names);
        expect_text(run->err, *names);
    }
}

Test(side_files, bookkeeping_is_left_out_silently)
{
    const char *const *names = LIST(".git/HEAD", ".cache/huggingface/a.lock", ".msc", ".mdl",
                                    "._model.safetensors", "recipe.yaml");
    struct run *run = convert_with(names);

    for (; *names; names++)
        cr_assert(!exists(text("out/%s", *names)), "%s was copied", *names);
    expect_no_text(run->err, "left out");
}

/* Archives made on a Chinese Windows unpack to such names, which JSON cannot hold. */
Test(side_files, a_name_in_gbk_is_left_out_with_a_warning)
{
    EXPECT_REMARK(convert_with(LIST("\xcb\xb5\xc3\xf7.txt")), "warning", "UTF-8");
    read_output("out");
    expect_text(expect_success(REQUANT(CONVERT()))->out, "Already finished");
}

Test(side_files, an_lfs_pointer_is_fatal_only_for_the_tokenizer)
{
    static const char pointer[] = "version https://git-lfs.github.com/spec/v1\nsize 9\n";

    write_model(LLAMA(0), "src");
    write_text("src/tokenizer.json", pointer);
    EXPECT_EARLY_REFUSAL(CONVERT(), "src/tokenizer.json", "LFS");
    move_file("src/tokenizer.json", "src/figure.png");
    EXPECT_REMARK(REQUANT(CONVERT()), "warning", "src/figure.png", "LFS");
}

Test(side_files, broken_and_circular_links)
{
    write_model(LLAMA(0), "src");
    make_link("src/tokenizer.json", "nowhere");
    EXPECT_EARLY_REFUSAL(CONVERT(), "src/tokenizer.json", "missing");
    remove_tree("src/tokenizer.json");
    make_link("src/again", ".");
    EXPECT_EARLY_REFUSAL(CONVERT(), "src/again", "circle");
}
