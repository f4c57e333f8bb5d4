/* Whose folder the output goes to. */
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/expect.h"

SUITE(destination);

Test(destination, an_empty_folder_or_a_link_to_one)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    cr_assert(mkdir("disk", 0777) == 0 && mkdir("disk/lost+found", 0777) == 0);
    make_link("out", "disk");
    expect_success(REQUANT(CONVERT()));
    expect_converted(source, "disk", BF16);
}

Test(destination, someone_elses_files_need_force)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    write_model(LLAMA(.is_sharded = true), "out");
    write_text("out/notes.txt", "mine");
    const char *before = fingerprint("out");
    EXPECT_REFUSAL(REQUANT(CONVERT()), "out: is not empty", "--force");
    expect_fingerprint("out", before);
    cr_assert(!exists("out/.requant"));

    expect_success(REQUANT(CONVERT("--force")));
    expect_converted(source, "out", BF16);
    cr_assert_str_eq(read_file("out/notes.txt").data, "mine");
}

Test(destination, force_removes_what_an_earlier_run_copied)
{
    write_text("src/old.py", "pass");
    check_convert(LLAMA(0));
    cr_assert(exists("out/old.py"));
    remove_tree("src/old.py");
    expect_success(REQUANT(CONVERT("--force")));
    cr_assert(!exists("out/old.py"));
}

Test(destination, a_bad_source_costs_nothing_even_with_force)
{
    check_convert(LLAMA(0));
    const char *before = fingerprint("out");
    resize_file("src/model.safetensors", 1000);
    EXPECT_REFUSAL(REQUANT(CONVERT("--force")), "truncated");
    expect_fingerprint("out", before);
}

Test(destination, a_file_in_the_way)
{
    write_model(LLAMA(0), "src");
    write_text("out", "mine");
    EXPECT_REFUSAL(REQUANT(CONVERT("--force")), "out: is not a folder");
    EXPECT_REFUSAL(REQUANT(LIST("convert", "src", "out/deeper")), "out: is not a folder");
    cr_assert_str_eq(read_file("out").data, "mine");
}

Test(destination, overlap_with_the_source_is_always_refused)
{
    static const char *const pairs[][2] = {
        { "top/src", "top/src" },   { "top/src", "top/./src/" },
        { "top/src", "top" },       { "top/src", "top/src/new/deeper" },
        { "top/src", "alias" },     { "top/src", "alias/new" },
        { "alias", "top/src/new" }, { "top/src/model.safetensors", "top/src" },
    };

    write_model(LLAMA(0), "top/src");
    make_link("alias", "top/src");
    const char *before = fingerprint("top");
    EACH (pair, pairs)
        EXPECT_REFUSAL(REQUANT(LIST("convert", (*pair)[0], (*pair)[1], "--force")), "overlaps");
    EXPECT_REFUSAL(REQUANT(LIST("convert", "top/src", "new/../top/src", "--force")), "\"..\"");
    expect_fingerprint("top", before);
    cr_assert(!exists("top/src/new") && !exists("top/src/.requant"));
    expect_success(REQUANT(LIST("convert", "top/src", "top/src-bf16")));
}

Test(destination, links_are_replaced_and_never_written_through)
{
    struct model *source = LLAMA(.is_fp8 = true);

    write_model(source, "src");
    write_text("src/tokenizer.json", "{}");
    write_text("kept", "mine");
    make_link("out/config.json", "../src/config.json");
    make_link("out/tokenizer.json", "../kept");
    cr_assert_eq(link("src/model.safetensors", "out/model.safetensors"), 0);
    const char *before = fingerprint("src");
    expect_success(REQUANT(CONVERT("--force")));
    expect_converted(source, "out", BF16);
    expect_fingerprint("src", before);
    cr_assert_str_eq(read_file("kept").data, "mine");
}

Test(destination, a_linked_subfolder_is_refused)
{
    write_model(LLAMA(0), "src");
    write_text("src/docs/a.md", "theirs");
    write_text("kept/a.md", "mine");
    make_link("out/docs", "../kept");
    EXPECT_REFUSAL(REQUANT(CONVERT("--force")), "out/docs", "through a link");
    cr_assert_str_eq(read_file("kept/a.md").data, "mine");
}

Test(destination, a_second_writer_is_locked_out)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    struct run *first = REQUANT_STOPPED(CONVERT(), .fault = "pwrite:2:stop");
    EXPECT_FAILURE(REQUANT(CONVERT()), "another requant");
    EXPECT_FAILURE(REQUANT(QUANTIZE("--force")), "another requant");
    expect_success(finish_run(first));
    expect_converted(source, "out", BF16);
}

Test(destination, a_dry_run_changes_nothing_and_predicts_the_run)
{
    static const char *const keys[] = { "/input_bytes", "/output_bytes", "/disk_bytes",
                                        "/tensors" };

    write_model(LLAMA(.is_sharded = true), "src");
    json_object *plan = json_result(REQUANT(QUANTIZE("--dry-run", "--json")));
    cr_assert(!exists("out"));
    json_object *result = json_result(REQUANT(QUANTIZE("--json")));
    EACH (key, keys)
        cr_assert(count_at(plan, *key) > 0 && count_at(plan, *key) == count_at(result, *key));

    const char *before = fingerprint("out");
    expect_text(expect_success(REQUANT(CONVERT("--dry-run", "--force")))->out, "Dry run");
    expect_fingerprint("out", before);
}

static void expect_overlap(const char *source, const char *culprit)
{
    const char *before = fingerprint("out");

    EXPECT_REFUSAL(REQUANT(LIST("convert", source, "out", "--force")), "overlaps", culprit);
    expect_fingerprint("out", before);
}

Test(destination, a_lone_file_that_is_a_link_in_it)
{
    write_model(LLAMA(0), "blobs");
    make_link("out/model.safetensors", "../blobs/model.safetensors");
    make_link("alias.safetensors", "out/model.safetensors");
    expect_overlap("out/model.safetensors", "out/model.safetensors");
    expect_overlap("alias.safetensors", "alias.safetensors");
}

Test(destination, any_file_of_the_source_that_lies_in_it_or_leads_through_it)
{
    static const char *const names[] = {
        "config.json",
        INDEX_NAME,
        "model-00002-of-00003.safetensors",
        "recipe.yaml",
        "consolidated.safetensors",
        "tokenizer.json",
        "checkpoint-5/model.safetensors",
    };

    EACH (name, names) {
        const char *path = text("src/%s", *name);
        start_case(*name);
        write_model(LLAMA(.is_sharded = true), "src");
        if (!exists(path))
            write_text(path, "{}");
        move_file(path, "out/model.safetensors");
        make_link(path, realpath("out/model.safetensors", NULL));
        expect_overlap("src", path);

        move_file("out/model.safetensors", "blobs/0");
        make_link("out/model.safetensors", "../blobs/0");
        expect_overlap("src", path);
    }
}

/* --force would remove a link with such a name. */
Test(destination, a_linked_folder_in_it_on_the_way_to_the_source)
{
    write_model(LLAMA(0), "disk/model");
    make_link("out/old.safetensors", "../disk");
    make_link("src", "out/old.safetensors/model");
    EXPECT_REFUSAL(REQUANT(CONVERT("--force")), "overlaps");
    cr_assert(exists("src/config.json"));
    expect_success(REQUANT(LIST("convert", "out/../disk/model", "out", "--force")));
}

Test(destination, a_folder_that_the_source_links_to)
{
    write_model(LLAMA(0), "src");
    write_model(LLAMA(0), "out");
    make_link("src/checkpoint-9", "../out");
    expect_overlap("src", "src/checkpoint-9");
    EXPECT_REFUSAL(REQUANT(LIST("convert", "src", "out/new")), "overlaps", "src/checkpoint-9");
}

Test(destination, statistics_that_lead_through_it)
{
    write_model(LLAMA(0), "src");
    write_text("kept", "mine");
    make_link("out/stats.safetensors", "../kept");
    make_link("stats", "out/stats.safetensors");
    EXPECT_REFUSAL(REQUANT(LIST("quantize", "src", "out", "--stats", "stats", "--force")),
                   "stats: lies in the output folder");
    cr_assert(exists("stats"));
}
