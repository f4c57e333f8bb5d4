/* How the output is cut into files. read_output() checks the index and the manifest each time. */
#include "tests/support/expect.h"

SUITE(shards);

Test(shards, one_for_each_of_the_source)
{
    struct model *source = LLAMA(.layers = 3, .is_sharded = true);
    struct model *output = check_convert(source);

    cr_assert_eq(output->shard, 3);
    EACH_TENSOR (tensor, source)
        cr_assert_eq(get_tensor(output, tensor->name)->shard, tensor->shard);
}

Test(shards, four_become_two_with_a_new_index)
{
    struct model *source = LLAMA(.layers = 3, .is_sharded = true);

    write_model(source, "src");
    expect_success(REQUANT(CONVERT("--max-shard-size", "128K")));
    cr_assert_eq(expect_converted(source, "out", BF16)->shard, 1);
}

Test(shards, no_file_passes_the_limit)
{
    static const struct {
        const char *flag;
        size_t bytes;
    } limits[] = { { "9KB", 9000 }, { "12K", 12288 }, { "0.02MiB", 20972 }, { "1G", GIB } };
    struct model *source = LLAMA(.is_fp8 = true);

    write_model(source, "src");
    EACH (limit, limits) {
        expect_success(
            REQUANT(QUANTIZE("--scheme", "w8a16", "--max-shard-size", limit->flag, "--force")));
        struct model *output = expect_quantized(source, "out", "w8a16", BF16, PROJECTIONS);
        for (int shard = 0; shard <= output->shard; shard++)
            cr_assert_leq(file_size(text("out/%s", shard_name(output, shard))), limit->bytes);
        cr_assert_eq(count_at(read_json("out/" MANIFEST_NAME), "/options/max-shard-size"),
                     limit->bytes);
    }
}

Test(shards, a_tensor_over_the_limit_is_alone_and_mentioned)
{
    struct model *source = new_model(NULL);

    add_random(source, "before", BF16, SHAPE(4));
    add_random(source, "large", BF16, SHAPE(4096));
    add_random(source, "after", BF16, SHAPE(4));
    write_model(source, "src");
    EXPECT_REMARK(REQUANT(CONVERT("--max-shard-size", "4K")), "to itself: large");
    cr_assert_eq(expect_converted(source, "out", BF16)->shard, 2);
}

Test(shards, converted_tensors_are_aligned)
{
    static const enum dtype dtypes[] = { U8, BF16, F32, U8, I64, BF16, I32 };
    struct model *source = new_model(NULL);

    EACH (dtype, dtypes)
        add_random(source, text("t%td", dtype - dtypes), *dtype, SHAPE(3));
    struct model *output = check_convert(source);
    EACH_TENSOR (tensor, output)
        cr_assert_eq((tensor->data - output->first->data) % dtype_bytes(tensor->dtype), 0);
}
