/* `inspect`. */
#include "tests/support/calibration.h"
#include "tests/support/mixture.h"

#define INSPECT(...) ((const char *const[8]){ "inspect", __VA_ARGS__ })

SUITE(inspect);

static size_t bytes_named(const struct model *model, const char *glob)
{
    size_t bytes = 0;

    EACH_TENSOR (tensor, model)
        bytes += matches(glob, tensor->name) ? tensor_bytes(tensor) : 0;
    return bytes;
}

Test(inspect, json_has_the_true_figures)
{
    struct model *source = LLAMA(.is_fp8 = true, .is_sharded = true);
    size_t tensors = 0, parameters = 0;

    write_model(source, "src");
    write_letter_tokenizer();
    EACH_TENSOR (tensor, source) {
        tensors++;
        parameters += tensor->is_part ? 0 : element_count(tensor->shape);
    }
    json_object *result = json_result(REQUANT(INSPECT("src", "--json")));

    cr_assert_str_eq(string_at(result, "/model_type"), "llama");
    cr_assert_str_eq(string_at(result, "/dialect"), "fp8");
    cr_assert_eq(count_at(result, "/tensors"), tensors);
    cr_assert_eq(count_at(result, "/shards"), 3);
    cr_assert_eq(count_at(result, "/parameters"), parameters);
    cr_assert_eq(count_at(result, "/bytes"), bytes_named(source, "*"));
    cr_assert_eq(count_at(result, "/bytes_by_dtype/F8_E4M3"), bytes_named(source, "*_proj.weight"));
    cr_assert_eq(count_at(result, "/bytes_by_dtype/F32"), bytes_named(source, "*_scale_inv"));
    cr_assert(count_at(result, "/ok") && count_at(result, "/can_run") &&
              count_at(result, "/has_tokenizer"));
    expect_json(json_at(result, "/side_files"), "['tokenizer.json']");
    expect_json(json_at(result, "/problems"), "[]");
}

Test(inspect, bytes_by_kind_of_layer)
{
    static const char *const kinds[][2] = {
        { "experts", "model.layers.1.mlp.experts.*" }, { "routers", "model.layers.1.mlp.gate.*" },
        { "embedding", "model.embed_tokens.*" },       { "head", "lm_head.*" },
        { "prediction", "model.layers.2.*" },          { "attention", "*.[01].self_attn.*_proj*" },
    };
    struct model *source = MIXTURE(.predicts = true);

    write_model(source, "src");
    json_object *result = json_result(REQUANT(INSPECT("src", "--json")));
    EACH (kind, kinds)
        cr_assert_eq(count_at(result, text("/bytes_by_kind/%s", (*kind)[0])),
                     bytes_named(source, (*kind)[1]), "%s", (*kind)[0]);
}

Test(inspect, bars_only_on_a_terminal)
{
    write_model(LLAMA(0), "src");
    const char *piped = expect_success(REQUANT(INSPECT("src"), .columns = 80))->out;

    expect_text(piped, "100.0%\n");
    expect_no_text(piped, "#");
    EXPECT_REMARK(REQUANT(INSPECT("src"), .columns = 80, .stdout_is_terminal = true),
                  "100.0%  ##########");
}

Test(inspect, says_why_a_model_cannot_be_calibrated)
{
    struct model *source = LLAMA(0);

    set_config(source, "/model_type", "'novel'");
    write_model(source, "src");
    const char *out = expect_success(REQUANT(INSPECT("src")))->out;

    expect_text(out, "no, only --method rtn");
    expect_text(out, "model_type novel");
    expect_text(out, "tokenizer    none usable");
}

Test(inspect, lists_every_problem_at_once)
{
    struct model *source = LLAMA(.layers = 3, .is_sharded = true);
    const char *shards[3];

    write_model(source, "src");
    for (int i = 0; i < 3; i++)
        shards[i] = text("src/%s", shard_name(source, i));
    remove_tree(shards[0]);
    resize_file(shards[1], file_size(shards[1]) - 100);
    write_text(shards[2], "version https://git-lfs.github.com/spec/v1\n");
    struct run *run = REQUANT(INSPECT("src"));

    cr_assert_eq(run->status, 1, "%s", run->err);
    for (int i = 0; i < 3; i++)
        expect_text(run->out, shard_name(source, i));
    expect_text(run->out, "Git LFS pointer");
    run = REQUANT(INSPECT("src", "--json"));
    json_object *result = printed_by(run);
    cr_assert_eq(run->status, 1);
    cr_assert_str_eq(string_at(result, "/ok"), "false");
    cr_assert_eq(json_object_array_length(json_at(result, "/problems")), 3, "%s", run->out);
}

Test(inspect, a_lone_file)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    json_object *result = json_result(REQUANT(INSPECT("src/model.safetensors", "--json")));

    cr_assert_eq(count_at(result, "/bytes"), bytes_named(source, "*"));
    cr_assert_eq(count_at(result, "/parameters"), bytes_named(source, "*") / 2);
    cr_assert_str_eq(string_at(result, "/can_run"), "false");
    EXPECT_REFUSAL(REQUANT(INSPECT("src/config.json")), "the model's folder", "requant fit");
    EXPECT_REFUSAL(REQUANT(INSPECT("absent")), "no such folder");
}

Test(inspect, compressed_shards_count_as_unpacked)
{
    write_model(LLAMA(.is_sharded = true), "src");
    expect_success(REQUANT(CONVERT("--compress")));
    json_object *plain = json_result(REQUANT(INSPECT("src", "--json")));
    json_object *packed = json_result(REQUANT(INSPECT("out", "--json")));

    expect_text(string_at(packed, "/warnings/0/message"), "zstd -d");
    json_object_object_del(packed, "warnings");
    json_object_object_del(plain, "warnings");
    expect_json(packed, json_object_to_json_string(plain));
}

Test(inspect, reads_no_tensor_data)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_hole(source, "a.weight", E4M3, SHAPE(1 << 18, 1 << 18));
    add_hole(source, "a.weight_scale_inv", F32, SHAPE(1 << 11, 1 << 11));
    set_config(source, "/model_type", "'novel'");
    write_model(source, "src");

    /* Its zero scales would be a problem, if they were seen. */
    cr_assert_not(expect_success(REQUANT(INSPECT("src"), .fault = "mmap:0:EIO"))->was_struck);
    cr_assert_not(expect_success(REQUANT(INSPECT("src"), .fault = "pread:12:EIO"))->was_struck);
}
