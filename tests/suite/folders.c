/* Finding the shards of a source. */
#include <sys/stat.h>

#include "tests/support/expect.h"

#define SHARD(number) "model-0000" #number "-of-00003.safetensors"
#define CACHE "hub/models--org--name"

SUITE(folders);

static struct model *write_three_shards(void)
{
    struct model *source = LLAMA(.is_sharded = true, .is_fp8 = true);

    write_model(source, "src");
    return source;
}

Test(folders, all_missing_shards_are_listed)
{
    write_three_shards();
    remove_tree("src/" SHARD(1));
    remove_tree("src/" SHARD(3));
    EXPECT_EARLY_REFUSAL(CONVERT(), SHARD(1) ": missing", SHARD(3) ": missing");
    remove_tree("src/" INDEX_NAME);
    EXPECT_EARLY_REFUSAL(CONVERT(), SHARD(1) ": missing", SHARD(3) ": missing");
}

Test(folders, all_short_shards_are_listed_with_what_they_lack)
{
    write_three_shards();
    resize_file("src/" SHARD(1), file_size("src/" SHARD(1)) - 100);
    resize_file("src/" SHARD(3), file_size("src/" SHARD(3)) - 1);
    EXPECT_EARLY_REFUSAL(CONVERT(), SHARD(1) ": truncated, 100 bytes short",
                         SHARD(3) ": truncated, 1 byte", "download it again");
}

Test(folders, failed_downloads_are_called_what_they_are)
{
    write_three_shards();
    write_text("src/" SHARD(1), "version https://git-lfs.github.com/spec/v1\noid sha256:0\n");
    write_file("src/" SHARD(2), zeroed(KIB), KIB);
    write_text("src/" SHARD(3), "<html><body>403</body></html>");
    EXPECT_EARLY_REFUSAL(CONVERT(), SHARD(1) ": a Git LFS pointer", SHARD(2) ": starts with zeros",
                         SHARD(3) ": a web page", "download it again");
}

Test(folders, the_index_decides_which_files_count)
{
    struct model *source = new_model(NULL);

    add_random(source, "a", BF16, SHAPE(4));
    write_model(source, "src");
    move_file("src/model.safetensors", "src/weights/odd name.st");
    write_text("src/" INDEX_NAME, requoted("{'weight_map': {'a': 'weights/odd name.st'}}"));
    write_model(LLAMA(0), "src");
    EXPECT_REMARK(REQUANT(CONVERT()), "left out", "transformers would load model.safetensors");
    expect_converted(source, "out", BF16);
    cr_assert(!exists("out/weights"));
}

Test(folders, a_stale_index_beside_a_whole_file)
{
    static const char *const cases[][2] = {
        { "{'weight_map': {'a': '" SHARD(1) "'}}", SHARD(1) " is missing" },
        { "{'weight_map': {'ghost': 'model.safetensors'}}", "lists ghost" },
    };
    struct model *source = LLAMA(0);

    EACH (item, cases) {
        start_case((*item)[1]);
        write_model(source, "src");
        write_text("src/" INDEX_NAME, requoted((*item)[0]));
        EXPECT_REMARK(REQUANT(CONVERT()), "warning", (*item)[1]);
        expect_converted(source, "out", BF16);
        cr_assert_eq(REQUANT(LIST("verify", "src"))->status, 1);
    }
}

Test(folders, model_safetensors_may_be_one_shard_of_several)
{
    write_model(LLAMA(0), "src");
    write_text("src/" INDEX_NAME,
               requoted("{'weight_map': {'a': 'model.safetensors', 'b': 'mtp.safetensors'}}"));
    EXPECT_EARLY_REFUSAL(CONVERT(), "mtp.safetensors: missing");
    write_text("src/" INDEX_NAME, requoted("{'weight_map': {'a': "));
    EXPECT_EARLY_REFUSAL(CONVERT(), "bad JSON", "remove the index");
}

Test(folders, an_index_entry_for_a_buffer_that_was_not_saved)
{
    struct model *source = write_three_shards();
    json_object *index = read_json("src/" INDEX_NAME);

    json_object_object_add(json_at(index, "/weight_map"), "model.rotary_emb.inv_freq",
                           json_object_new_string(SHARD(1)));
    write_text("src/" INDEX_NAME, json_object_to_json_string(index));
    EXPECT_REMARK(REQUANT(CONVERT()), "warning", "model.rotary_emb.inv_freq");
    expect_converted(source, "out", BF16);
}

Test(folders, the_config_may_name_the_weights)
{
    struct model *source = LLAMA(0), *other = new_model(NULL);

    set_config(source, "/transformers_weights", "'tuned.safetensors'");
    write_model(source, "src");
    move_file("src/model.safetensors", "src/tuned.safetensors");
    add_random(other, "a", BF16, SHAPE(4));
    other->config = NULL;
    write_model(other, "src");
    EXPECT_REMARK(REQUANT(CONVERT()), "left out", "model.safetensors");
    expect_converted(source, "out", BF16);
}

Test(folders, the_index_of_a_variant_is_not_copied)
{
    write_three_shards();
    move_file("src/" INDEX_NAME, "src/model.safetensors.index.fp16.json");
    expect_success(REQUANT(CONVERT()));
    cr_assert(!exists("out/model.safetensors.index.fp16.json"));
}

Test(folders, an_adapter_alone_is_no_model)
{
    write_model(LLAMA(0), "src");
    move_file("src/model.safetensors", "src/adapter_model.safetensors");
    write_text("src/adapter_config.json", "{}");
    EXPECT_EARLY_REFUSAL(CONVERT(), "holds an adapter", "merge_and_unload");
}

/* tests/interop/test_folders.py runs the command. */
Test(folders, pytorch_files_are_refused_with_a_command)
{
    write_text("src/pytorch_model-00001-of-00002.bin", "PK");
    EXPECT_EARLY_REFUSAL(CONVERT(), "python3 -c", "' src/pytorch_model-*.bin");
    write_text("my model/pytorch_model.bin", "PK");
    EXPECT_REFUSAL(REQUANT(LIST("convert", "my model", "out")), "'my model'/pytorch_model.bin");
}

Test(folders, shards_without_an_index)
{
    struct model *source = write_three_shards();

    remove_tree("src/" INDEX_NAME);
    expect_success(REQUANT(CONVERT()));
    expect_converted(source, "out", BF16);
}

Test(folders, bad_indexes)
{
    static const char *const cases[][2] = {
        { "{'weight_map': {'ghost': '" SHARD(1) "'}}", "ghost" },
        { "{'weight_map': {'a': '../" SHARD(1) "'}}", "not to a file in the folder" },
        { "{'weight_map': {'a': 7}}", "not to a file in the folder" },
        { "{'weight_map': {}}", "no tensors" },
        { "{'weight_map': []}", "expected an object" },
        { "{'weight_map': {'a': ", "bad JSON" },
    };

    write_three_shards();
    EACH (item, cases) {
        write_text("src/" INDEX_NAME, requoted((*item)[0]));
        EXPECT_EARLY_REFUSAL(CONVERT(), "src/" INDEX_NAME, (*item)[1]);
    }
}

Test(folders, a_tensor_in_two_shards)
{
    struct model *source = LLAMA(.is_sharded = true);

    add_random(source, "model.embed_tokens.weight", BF16, SHAPE(2, 2));
    write_model(source, "src");
    EXPECT_EARLY_REFUSAL(CONVERT(), "duplicate tensor model.embed_tokens.weight", SHARD(1),
                         SHARD(3));
}

Test(folders, sources_that_are_no_model)
{
    EXPECT_EARLY_REFUSAL(CONVERT(), "src: no such file");
    cr_assert_eq(mkfifo("src", 0666), 0);
    EXPECT_EARLY_REFUSAL(CONVERT(), "src: not a regular file");
    remove_tree("src");
    write_text("src/pytorch_model.bin", "PK");
    EXPECT_EARLY_REFUSAL(CONVERT(), "no .safetensors files", ".bin");
}

/* Each file is a link to a blob, which is a link to a store that all models share. */
static struct model *write_hub_cache(void)
{
    struct model *source = write_three_shards();
    int blob = 0;

    write_text("src/tokenizer.json", "{}");
    for (const char **name = list_files("src"); *name; name++, blob++) {
        move_file(text("src/%s", *name), text("hub/blobs/ab/%d", blob));
        make_link(text(CACHE "/blobs/%d", blob), text("../../blobs/ab/%d", blob));
        make_link(text(CACHE "/snapshots/c0ffee/%s", *name), text("../../blobs/%d", blob));
    }
    write_text(CACHE "/refs/main", "c0ffee");
    return source;
}

Test(folders, a_hugging_face_cache)
{
    static const char *const paths[] = { CACHE "/snapshots/c0ffee", CACHE };
    struct model *source = write_hub_cache();
    const char *before = fingerprint("hub");
    struct stat status;

    EACH (path, paths) {
        remove_tree("out");
        expect_success(REQUANT(LIST("convert", *path, "out")));
        expect_converted(source, "out", BF16);
        cr_assert(lstat("out/tokenizer.json", &status) == 0 && S_ISREG(status.st_mode));
    }
    EXPECT_REFUSAL(REQUANT(LIST("convert", paths[0], "hub/blobs", "--force")), "overlaps");
    expect_fingerprint("hub", before);
}

Test(folders, chinese_paths_with_spaces_and_closing_slashes)
{
    struct model *source = LLAMA(0);

    write_model(source, "模型/通义 千问");
    expect_text(
        expect_success(REQUANT(LIST("quantize", "模型/通义 千问/", "输出/新 的/量化//")))->out,
        "输出/新 的/量化");
    expect_quantized(source, "输出/新 的/量化", "w8a8", BF16, PROJECTIONS);
}

Test(folders, a_lone_file_named_in_gbk)
{
    const char *const *words = LIST("convert", "\xc4\xa3\xd0\xcd.safetensors", "out");

    write_model(LLAMA(0), "src");
    move_file("src/model.safetensors", words[1]);
    expect_success(REQUANT(words));
    expect_text(expect_success(REQUANT(words))->out, "Already finished");
}
