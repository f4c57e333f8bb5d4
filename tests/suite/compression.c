/* --compress, and reading what it writes. */
#include <stdio.h>
#include <string.h>
#include <xxhash.h>
#include <zstd.h>

#include "tests/support/batch.h"

#define SHARD "model.safetensors"
#define PACKED "out/" SHARD ".zst"

SUITE(compression);

/* Three frames. The first is slow to make and the second quick, so they finish out of turn. */
static struct model *write_large_model(void)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_encoded(source, "layers.0.up_proj.weight", BLOCK_FP8, SHAPE(300, 1000));
    add_hole(source, "layers.1.filler", BF16, SHAPE(WINDOW_BYTES));
    add_encoded(source, "layers.2.up_proj.weight", BLOCK_FP8, SHAPE(130, 129));
    write_model(source, "src");
    return source;
}

/* As `zstd -d` does, knowing nothing of seek tables. */
static struct bytes unpacked(struct bytes packed)
{
    ZSTD_DStream *stream = ZSTD_createDStream();
    ZSTD_inBuffer in = { packed.data, packed.size, 0 };
    ZSTD_outBuffer out = { zeroed(16 * MIB), 16 * MIB, 0 };
    size_t status = 1;

    while (in.pos < in.size && !ZSTD_isError(status))
        status = ZSTD_decompressStream(stream, &out, &in);
    cr_assert_eq(status, 0, "%s", ZSTD_getErrorName(status));
    return (struct bytes){ out.dst, out.pos };
}

static void unpack_folder(const char *folder, bool keeps_packed)
{
    for (const char **name = list_files(folder); *name; name++) {
        if (!matches("*.zst", *name))
            continue;
        const char *path = text("%s/%s", folder, *name);
        struct bytes plain = unpacked(read_file(path));
        write_file(text("%.*s", (int)(strlen(path) - strlen(".zst")), path), plain.data,
                   plain.size);
        if (!keeps_packed)
            remove_tree(path);
    }
}

/* The manifest records the options, and so differs. */
static void expect_same_model(const char *folder, const char *other)
{
    const char *found = fingerprint(folder), *wanted = fingerprint(other);

    cr_assert_eq(count_lines(found, "*"), count_lines(wanted, "*"), "%s\n%s", found, wanted);
    cr_assert_geq(count_lines(wanted, "*"), 3);
    for (const char **line = lines_like(wanted, "!(" MANIFEST_NAME "*)"); *line; line++)
        expect_text(found, *line);
}

static size_t u32_at(const char *bytes)
{
    return (uint32_t)load_code(I32, bytes, 0);
}

Test(compression, a_plain_decoder_restores_the_shards)
{
    struct model *source = write_large_model();
    json_object *result = json_result(REQUANT(CONVERT("--compress", "--json")));
    size_t size = file_size(PACKED);

    cr_assert(!exists("out/" SHARD));
    unpack_folder("out", false);
    expect_converted(source, "out", BF16);
    cr_assert_eq(count_at(result, "/compressed_bytes"), size);
    cr_assert_float_eq(number_at(result, "/compression_ratio"),
                       (double)size / (double)file_size("out/" SHARD), 1e-3);

    start_case("quantized");
    write_inputs(LLAMA(.is_sharded = true));
    expect_success(REQUANT(SMOOTH("--format", "ascend")));
    move_file("out", "plain");
    expect_success(REQUANT(SMOOTH("--format", "ascend", "--compress")));
    EXPECT_DOUBT(VERIFY("out"), "zstd -d");
    unpack_folder("out", false);
    expect_same_model("out", "plain");
}

/* By zstd_seekable_compression_format.md, in zstd's contrib/seekable_format. */
Test(compression, the_seek_table_follows_the_specification)
{
    write_large_model();
    expect_success(REQUANT(CONVERT("--compress")));
    struct bytes file = read_file(PACKED);
    const char *footer = file.data + file.size - 9, *frame = file.data;
    size_t count = u32_at(footer), left = unpacked(file).size;
    const char *entries = footer - 8 * count;

    cr_assert(count == 3 && footer[4] == 0 && u32_at(footer + 5) == 0x8F92EAB1);
    cr_assert(u32_at(entries - 8) == 0x184D2A5E && u32_at(entries - 4) == 8 * count + 9);
    for (const char *entry = entries; entry < footer; entry += 8) {
        size_t size = u32_at(entry), plain = u32_at(entry + 4);
        cr_assert_eq(ZSTD_findFrameCompressedSize(frame, entries - frame), size);
        cr_assert(frame[4] & 4, "the frame has no checksum");
        cr_assert_eq(ZSTD_decompress(zeroed(plain), plain, frame, size), plain);
        cr_assert_eq(plain, left < WINDOW_BYTES ? left : WINDOW_BYTES);
        frame += size;
        left -= plain;
    }
    cr_assert(frame == entries - 8 && left == 0);
}

Test(compression, the_same_bytes_for_any_threads_and_after_a_failed_frame)
{
    write_large_model();
    const char *wanted = clean_fingerprint(QUANTIZE("--compress", "--threads", "1"));

    for (int n = 1; n <= 4; n++) {
        const char *const *words = QUANTIZE("--compress", "--threads", text("%d", n + 1));
        EXPECT_FAILURE(REQUANT(words, .fault = text("pwrite:%d:ENOSPC", n), .file = "00001-*"),
                       PACKED, "No space");
        expect_fingerprint("out", "");
        expect_success(REQUANT(words));
        expect_finished(wanted);
        remove_tree("out");
    }
}

/* The threads with later frames are waiting for the one that is never made. */
Test(compression, bad_input_in_the_first_frame_ends_every_thread)
{
    struct model *source = write_large_model();

    fill(source->first->scale, 1e6);
    write_model(source, "src");
    EXPECT_REFUSAL(REQUANT(CONVERT("--compress", "--dtype", "fp16", "--threads", "4")),
                   "layers.0.up_proj");
    expect_finished("");
}

static json_object *use_as_source(const char *folder)
{
    expect_success(REQUANT(LIST("convert", folder, text("%s.f32", folder), "--dtype", "fp32")));
    expect_success(REQUANT(
        LIST("quantize", folder, text("%s.best", folder), "--method", "best", "--calib", IDS)));
    expect_success(REQUANT(LIST("calibrate", folder, text("%s.stats", folder), "--calib", IDS)));
    return json_result(REQUANT(LIST("eval", folder, "src", folder, "--text", IDS, "--json")));
}

Test(compression, every_command_reads_a_packed_folder)
{
    write_inputs(LLAMA(.hidden = 32, .is_sharded = true));
    expect_success(REQUANT(LIST("quantize", "src", "plain", "--method", "rtn")));
    expect_success(REQUANT(QUANTIZE("--compress")));
    json_object *wanted = use_as_source("plain"), *found = use_as_source("out");

    expect_same_model("out.f32", "plain.f32");
    expect_same_model("out.best", "plain.best");
    cr_assert(same_bytes(read_file("out.stats"), read_file("plain.stats")));
    for (const char *const *key = LIST("/models/0/perplexity", "/models/1/kl", "/models/2/kl");
         *key; key++)
        cr_assert_eq(number_at(found, *key), number_at(wanted, *key), "%s", *key);
}

Test(compression, a_lone_packed_file_is_a_source)
{
    struct model *source = write_large_model();

    expect_success(REQUANT(CONVERT("--compress")));
    move_file(PACKED, "lone.safetensors.zst");
    expect_success(REQUANT(LIST("convert", "lone.safetensors.zst", "again", "--dtype", "bf16")));
    struct model *output = read_output("again");
    EACH_TENSOR (tensor, source)
        if (!tensor->is_part)
            expect_cast(tensor, get_tensor(output, tensor->name), BF16);
}

static void put_u32(FILE *file, size_t value)
{
    require(fwrite(&(uint32_t){ value }, sizeof(uint32_t), 1, file) == 1, "fwrite");
}

/* Frames that cut through values, and a table with checksums, which a reader may ignore. */
static void pack_as_another_tool(const char *path)
{
    enum { FRAME = 4099 };
    struct bytes plain = read_file(path), table;
    FILE *file = fopen(text("%s.zst", path), "w"),
         *entries = open_memstream(&table.data, &table.size);
    char frame[2 * FRAME];

    for (size_t at = 0; at < plain.size; at += FRAME) {
        size_t size = plain.size - at < FRAME ? plain.size - at : FRAME;
        put_u32(
            entries,
            fwrite(frame, 1, ZSTD_compress(frame, sizeof frame, plain.data + at, size, 3), file));
        put_u32(entries, size);
        put_u32(entries, XXH64(plain.data + at, size, 0));
    }
    fclose(entries);
    put_u32(file, 0x184D2A5E);
    put_u32(file, table.size + 9);
    fwrite(table.data, 1, table.size, file);
    put_u32(file, table.size / 12);
    fputc(0x80, file);
    put_u32(file, 0x8F92EAB1);
    require(fclose(file) == 0, path);
    remove_tree(path);
}

Test(compression, another_tools_seekable_file_is_read)
{
    struct model *source = LLAMA(.is_fp8 = true);

    write_model(source, "src");
    pack_as_another_tool("src/" SHARD);
    expect_success(REQUANT(CONVERT()));
    expect_converted(source, "out", BF16);
    cr_assert(!exists(PACKED));
}

Test(compression, packed_unpacked_or_both_it_verifies_and_is_finished)
{
    write_model(LLAMA(.is_sharded = true), "src");
    expect_success(REQUANT(QUANTIZE("--compress")));
    size_t bytes = count_at(EXPECT_DOUBT(VERIFY("out"), "compressed"), "/checked_bytes");

    for (int keeps_packed = 1; keeps_packed >= 0; keeps_packed--) {
        unpack_folder("out", keeps_packed);
        json_object *result = EXPECT_SOUND(VERIFY("out"));
        cr_assert(bytes > 0 && count_at(result, "/checked_bytes") == bytes);
        expect_no_text(json_object_to_json_string(result), "compressed");
        expect_text(expect_success(REQUANT(QUANTIZE("--compress")))->out, "Already finished");
    }
}

/* Readers would take the unpacked one. */
Test(compression, a_rerun_removes_a_half_unpacked_shard)
{
    write_model(LLAMA(0), "src");
    expect_success(REQUANT(CONVERT("--compress")));
    const char *wanted = fingerprint("out");

    unpack_folder("out", true);
    resize_file("out/" SHARD, 5000);
    EXPECT_PROBLEM(VERIFY("out"), "out/" SHARD);
    expect_success(REQUANT(CONVERT("--compress")));
    expect_finished(wanted);
}

Test(compression, force_leaves_no_shard_of_the_other_form)
{
    write_model(LLAMA(0), "src");
    const char *plain = clean_fingerprint(CONVERT()),
               *packed = clean_fingerprint(CONVERT("--compress"));

    expect_success(REQUANT(CONVERT()));
    EXPECT_REFUSAL(REQUANT(CONVERT("--compress")), "compress", "--force");
    expect_success(REQUANT(CONVERT("--compress", "--force")));
    expect_finished(packed);
    expect_success(REQUANT(CONVERT("--force")));
    expect_finished(plain);
}

static void expect_damage_is_caught(const char *data, size_t size, const char *phrase)
{
    write_file(PACKED, data, size);
    EXPECT_PROBLEM(VERIFY("out"), SHARD ".zst", phrase);
    EXPECT_REFUSAL(REQUANT(LIST("convert", "out", "next", "--force")), SHARD ".zst", phrase);
    expect_unfinished("next");
}

Test(compression, a_flipped_byte_is_caught)
{
    write_large_model();
    expect_success(REQUANT(CONVERT("--compress")));
    struct bytes file = read_file(PACKED);

    /* From the end: the footer's magic, flags and count; a frame's two sizes; the table's size and
     * magic; the last frame's checksum and data; the first frame's data and magic. */
    const size_t distances[] = { 1, 5, 9, 13, 17, 21, 37, 41, 42, 1000, file.size / 2, file.size };
    EACH (distance, distances) {
        name_case(text("%zu from the end", *distance));
        file.data[file.size - *distance] ^= 4;
        expect_damage_is_caught(file.data, file.size, "");
        file.data[file.size - *distance] ^= 4;
    }
}

Test(compression, a_truncated_file_or_a_plain_stream_is_caught)
{
    write_model(LLAMA(0), "src");
    expect_success(REQUANT(CONVERT("--compress")));
    const char *wanted = fingerprint("out");
    struct bytes file = read_file(PACKED);

    /* Without its table of 25 bytes, it is what `zstd` would write. */
    const size_t sizes[] = { 0, 5, file.size / 2, file.size - 25, file.size - 1 };
    EACH (size, sizes)
        expect_damage_is_caught(file.data, *size, "seek table");
    expect_success(REQUANT(CONVERT("--compress")));
    expect_finished(wanted);
}

Test(compression, a_tight_disk_is_tried_and_a_hopeless_one_refused)
{
    write_large_model(); /* 8.6 MiB */
    EXPECT_FAILURE(REQUANT(CONVERT("--compress"), .variable = "FAKE_FREE_BYTES=4000000"),
                   "not enough space");
    EXPECT_REMARK(REQUANT(CONVERT("--compress"), .variable = "FAKE_FREE_BYTES=8000000"), "warning",
                  "compress that far");
}
