/* Random shapes, encodings, shards and options, against the formulas. */
#include "tests/support/expect.h"

#define PICK(seed, array) ((array)[random_below(seed, COUNT_OF(array))])

SUITE(random_models);

enum { MODELS = 60 };

static size_t random_length(uint64_t *seed)
{
    static const size_t edges[] = { 1, 2, 31, 32, 33, 127, 128, 129, 256 };
    return random_below(seed, 2) ? PICK(seed, edges) : 1 + random_below(seed, 300);
}

static struct encoding random_encoding(uint64_t *seed, size_t block_rows, size_t block_cols)
{
    static const enum dtype dtypes[] = { BF16, F16, E4M3, E4M3, E5M2 };
    static const enum dtype scale_dtypes[] = { F32, BF16, F16, E8M0, U8 };
    static const char *const names[] = { NULL, "weight_scale", "scale" };
    enum dtype dtype = PICK(seed, dtypes), scale_dtype = PICK(seed, scale_dtypes);
    const char *name = PICK(seed, names);

    if (dtype_bytes(dtype) > 1)
        return (struct encoding){ .dtype = dtype };
    if (random_below(seed, 4) == 0)
        return (struct encoding){ dtype, scale_dtype, 1, 0, name };
    return (struct encoding){ dtype, scale_dtype, block_rows, block_cols, name };
}

static struct model *random_model(uint64_t *seed)
{
    static const size_t sides[] = { 1, 7, 32, 64, 128 };
    size_t block_rows = PICK(seed, sides), block_cols = PICK(seed, sides);
    struct model *model = new_model(
        text("{'quant_method': 'fp8', 'weight_block_size': [%zu, %zu]}", block_rows, block_cols));

    model->seed = random_bits(seed);
    for (size_t i = 0, count = 1 + random_below(seed, 6); i < count; i++) {
        size_t rows = random_length(seed), cols = random_length(seed);
        model->shard += i && random_below(seed, 3) == 0;
        add_random(model, text("layers.%zu.counts", i), U8, SHAPE(cols % 5));
        struct tensor *weight =
            add_encoded(model, text("layers.%zu.down_proj.weight", i),
                        random_encoding(seed, block_rows, block_cols), SHAPE(rows, cols));
        if (weight->scale)
            weight->scale->shard = (int)random_below(seed, model->shard + 1);
    }
    return model;
}

Test(random_models, convert_and_quantize)
{
    static const struct {
        const char *flag;
        enum dtype dtype;
    } dtypes[] = { { "bf16", BF16 }, { "fp16", F16 }, { "fp32", F32 } };
    static const char *const schemes[] = { "w8a8", "w8a16", "fp8" };

    for (uint64_t number = 0; number < MODELS; number++) {
        uint64_t seed = number;
        struct model *source = random_model(&seed);
        const char *threads = text("--threads=%zu", 1 + random_below(&seed, 5));
        const char *limit = random_below(&seed, 2) ? "--max-shard-size=40K" : NULL;
        const char *scheme = PICK(&seed, schemes);
        size_t wide = number % 3, half = number % 2;

        start_case(text("seed %zu", (size_t)number));
        write_model(source, "src");
        expect_success(REQUANT(CONVERT("--dtype", dtypes[wide].flag, threads, limit)));
        expect_converted(source, "out", dtypes[wide].dtype);
        expect_success(REQUANT(
            QUANTIZE("--force", "--scheme", scheme, "--dtype", dtypes[half].flag, threads, limit)));
        expect_quantized(source, "out", scheme, dtypes[half].dtype, PROJECTIONS);
    }
}
