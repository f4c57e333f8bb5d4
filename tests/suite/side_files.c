/* Everything in a model folder besides the weights. */
#include <string.h>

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

static void write_adapter(const char *folder)
{
    struct model *adapter = new_model(NULL);

    add_random(adapter, "base_model.model.layers.0.q_proj.lora_A.weight", F32, SHAPE(2, 64));
    write_model(adapter, "adapter");
    move_file("adapter/model.safetensors", text("%s/adapter_model.safetensors", folder));
    write_text(text("%s/adapter_config.json", folder), "{\"peft_type\": \"LORA\"}");
}

Test(side_files, an_adapter_is_carried_whole_and_is_no_shard)
{
    struct model *source = LLAMA(.is_sharded = true);

    write_model(source, "src");
    remove_tree("src/" INDEX_NAME);
    write_adapter("src");
    expect_no_text(expect_success(REQUANT(CONVERT()))->err, "left out");
    struct bytes weights = read_file("src/adapter_model.safetensors");
    cr_assert_eq(file_size("out/adapter_model.safetensors"), weights.size);
    cr_assert_arr_eq(read_file("out/adapter_model.safetensors").data, weights.data, weights.size);
    cr_assert(exists("out/adapter_config.json"));
    expect_no_text(read_file("out/" INDEX_NAME).data, "lora_A");
}

/* transformers would apply it to the new weights. */
Test(side_files, force_removes_the_adapter_of_the_replaced_model)
{
    write_model(LLAMA(0), "src");
    write_adapter("out");
    expect_success(REQUANT(CONVERT("--force")));
    cr_assert(!exists("out/adapter_config.json") && !exists("out/adapter_model.safetensors"));
}

Test(side_files, half_an_adapter_is_mentioned)
{
    EXPECT_REMARK(convert_with(LIST("adapter_config.json")), "warning", "no adapter_model");
    start_case("weights alone");
    EXPECT_REMARK(convert_with(LIST("adapter_model.safetensors")), "left out", "adapter_model");
}

Test(side_files, training_state_is_left_out_and_mentioned)
{
    static const char *const names[] = {
        "optimizer.pt",
        "optimizer.bin",
        "scheduler.pt",
        "scaler.pt",
        "rng_state.pth",
        "rng_state_0.pth",
        "random_states_0.pkl",
        "rank0-of-8-optimizer.pt",
        "latest",
        "global_step5/mp_rank_00.pt",
        "optimizer_0/__0_0.distcp",
        "pytorch_model_fsdp_0/__0_0.distcp",
    };

    EACH (name, names) {
        start_case(*name);
        struct run *run = convert_with(LIST(*name, "trainer_state.json", "scheduler/config.json"));
        expect_text(run->err, text("training state: %.*s", (int)strcspn(*name, "/"), *name));
        cr_assert(!exists(text("out/%s", *name)), "%s was copied", *name);
        cr_assert(exists("out/trainer_state.json") && exists("out/scheduler/config.json"));
    }
}

Test(side_files, what_no_loader_opens_does_not_stop_the_run)
{
    write_model(LLAMA(0), "src");
    make_link("src/wandb/latest-run", "nowhere");
    write_text("src/tokenizer_code/__init__.py", "");
    EXPECT_REMARK(REQUANT(CONVERT()), "warning", "leads to nothing: wandb/latest-run");
    cr_assert(exists("out/tokenizer_code/__init__.py"));
}
