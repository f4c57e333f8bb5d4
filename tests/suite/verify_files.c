/* `verify`: checksums, the manifest, the index, permissions, and how it reports. */
#include <sys/stat.h>

#include "tests/support/ascend.h"

#define SHARD "out/model.safetensors"
#define MANIFEST "out/" MANIFEST_NAME

SUITE(verify_files);

static void write_output(const char *const *words)
{
    write_model(LLAMA(0), "src");
    write_text("src/tokenizer_config.json", "{}");
    expect_success(REQUANT(words));
}

static void edit_json(const char *path, const char *pointer, const char *value)
{
    struct model holder = { .config = read_json(path) };

    set_config(&holder, pointer, value);
    write_text(path, json_object_to_json_string(holder.config));
}

Test(verify_files, a_good_folder_passes_and_is_left_alone)
{
    write_output(QUANTIZE());
    const char *before = fingerprint("out");
    cr_assert_gt(count_at(EXPECT_SOUND(VERIFY("out")), "/checked_bytes"), file_size(SHARD));
    expect_text(expect_success(REQUANT(LIST("verify", "out")))->out, "all as in the manifest");
    expect_text(expect_success(REQUANT(LIST("verify", "src")))->out, "no manifest");
    expect_fingerprint("out", before);
}

Test(verify_files, a_flipped_byte_names_the_file_and_the_tensors_there)
{
    struct model *source = new_model(NULL);

    add_hole(source, "a.first", BF16, SHAPE(MIB));      /* up to 2 MiB */
    add_hole(source, "b.second", BF16, SHAPE(2 * MIB)); /* 6 */
    add_hole(source, "c.third", BF16, SHAPE(2 * MIB));  /* 10 */
    add_hole(source, "d.fourth", BF16, SHAPE(8));
    set_config(source, "/model_type", "'other'");
    write_model(source, "src");
    expect_success(REQUANT(CONVERT()));
    flip_byte(SHARD, 5 * MIB);
    EXPECT_PROBLEM(VERIFY("out"), SHARD, "bytes 4194304 to 8388608, in b.second, c.third;");
    flip_byte(SHARD, 5 * MIB);
    flip_byte(SHARD, file_size(SHARD) - 1);
    EXPECT_PROBLEM(VERIFY("out"), "bytes 8388608 to", "in c.third, d.fourth;");
}

Test(verify_files, missing_short_and_edited_files_are_listed_together)
{
    write_output(QUANTIZE());
    resize_file(SHARD, file_size(SHARD) - 100);
    remove_tree("out/tokenizer_config.json");
    edit_json("out/config.json", "/rope_theta", "5.0");
    EXPECT_PROBLEM(VERIFY("out"), SHARD ": damaged",
                   "tokenizer_config.json: is in the manifest, but missing",
                   "config.json: damaged or edited");

    struct run *run = REQUANT(LIST("verify", "out"));
    cr_assert_eq(run->status, 1);
    expect_text(run->out, "problem: " SHARD);
    expect_no_text(run->out, "No problems");
    remove_tree(SHARD);
    EXPECT_PROBLEM(VERIFY("out"), SHARD, "missing");
}

Test(verify_files, a_read_error_is_a_problem)
{
    write_output(QUANTIZE());
    expect_verdict(REQUANT(VERIFY("out"), .fault = "pread:0:EIO"), false,
                   LIST(SHARD, "Input/output error"));
}

Test(verify_files, an_unfinished_folder)
{
    write_model(LLAMA(0), "src");
    EXPECT_FAILURE(
        REQUANT(QUANTIZE("--max-shard-size", "32K", "--threads", "1"), .fault = "rename:4:EIO"),
        "out");
    EXPECT_PROBLEM(VERIFY("out"), "unfinished");
}

Test(verify_files, a_bad_manifest)
{
    static const char *const cases[][3] = {
        { "/format_version", "2", "newer requant" },
        { "/format_version", "null", "no version" },
        { "/files", "[]", "no files" },
        { "/files/0/xxh3", "[]", "entry 1 is damaged" },
        { "/files/1/bytes", "-1", "entry 2 is damaged" },
        { "/files/0/name", "'../src/config.json'", "entry 1 is damaged" },
    };

    write_output(QUANTIZE());
    struct bytes good = read_file(MANIFEST);
    EACH (item, cases) {
        edit_json(MANIFEST, (*item)[0], (*item)[1]);
        EXPECT_PROBLEM(VERIFY("out"), MANIFEST, (*item)[2]);
        write_file(MANIFEST, good.data, good.size);
    }
    resize_file(MANIFEST, good.size / 2);
    EXPECT_PROBLEM(VERIFY("out"), MANIFEST);
}

Test(verify_files, what_is_no_folder_is_bad_usage)
{
    write_text("file", "");
    EXPECT_REFUSAL(REQUANT(VERIFY("nothing")), "no such folder");
    EXPECT_REFUSAL(REQUANT(VERIFY("file")), "not a folder");
    EXPECT_REFUSAL(REQUANT(LIST("verify")), "DIR");
    EXPECT_PROBLEM(VERIFY("."), "config.json", "no .safetensors");
}

Test(verify_files, an_index_that_disagrees_with_the_shards)
{
    const struct model *source = LLAMA(.is_sharded = true);

    write_model(source, "src");
    edit_json("src/" INDEX_NAME, "/weight_map/" Q_PROJ ".weight",
              text("'%s'", shard_name(source, 1)));
    EXPECT_PROBLEM(VERIFY("src"), Q_PROJ);
    write_model(source, "src");
    edit_json("src/" INDEX_NAME, "/weight_map/ghost.weight", text("'%s'", shard_name(source, 1)));
    EXPECT_PROBLEM(VERIFY("src"), "ghost.weight");

    write_model(source, "src");
    json_object *index = read_json("src/" INDEX_NAME);
    json_object_object_del(json_at(index, "/weight_map"), K_PROJ ".weight");
    write_text("src/" INDEX_NAME, json_object_to_json_string(index));
    EXPECT_PROBLEM(VERIFY("src"), "omits", K_PROJ);
}

Test(verify_files, leftovers_in_an_ascend_folder)
{
    write_output(QUANTIZE("--format", "ascend"));
    write_model(LLAMA(.is_sharded = true), "sharded");
    move_file("sharded/" INDEX_NAME, "out/" INDEX_NAME);
    EXPECT_PROBLEM(VERIFY("out"), INDEX_NAME " looks stale");
    remove_tree("out/" INDEX_NAME);

    move_file("sharded/model-00001-of-00003.safetensors", "out/old.safetensors");
    write_text("out/quant_model_description_w8a8.json", read_file("out/" DESCRIPTION).data);
    EXPECT_PROBLEM(VERIFY("out"), "old.safetensors is not among", "more than one");
}

Test(verify_files, permissions_matter_to_mindie_alone)
{
    write_output(QUANTIZE("--format", "ascend"));
    EXPECT_SOUND(VERIFY("out", "--engine", "mindie"));
    require(!chmod("out/config.json", 0644) && !chmod("out/" DESCRIPTION, 0666) &&
                !chmod("out", 0777),
            "chmod");
    EXPECT_PROBLEM(VERIFY("out", "--engine", "mindie"), "config.json has mode 644",
                   DESCRIPTION " has mode 666", "out has mode 777", "chmod");
    EXPECT_SOUND(VERIFY("out", "--engine", "vllm-ascend"));
    move_file("out/config.json", "config.json");
    make_link("out/config.json", "../config.json");
    EXPECT_PROBLEM(VERIFY("out", "--engine", "mindie"), "config.json is a link");
}

Test(verify_files, mindie_limits_entries_and_json_sizes)
{
    write_output(QUANTIZE("--format", "ascend"));
    for (int i = 0; i < 1024; i++)
        write_text(text("out/%d.json", i), "");
    resize_file("out/7.json", 100 * MIB + 1);
    EXPECT_PROBLEM(VERIFY("out", "--engine", "mindie"), "at most 1024", "7.json is 100");
}
