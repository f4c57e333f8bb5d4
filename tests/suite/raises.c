/* --max-size, --max-kl, and the layer that stays float by default.
 * tests/interop/test_sensitivity.py compares the measured effects with PyTorch's. */
#include "tests/support/ascend.h"
#include "tests/support/batch.h"
#include "tests/support/mixture.h"

SUITE(raises);

#define W4A16 "--scheme", "w4a16", "--group-size", "32"
#define W4A8 "--scheme", "w4a8", "--engine", "vllm-ascend"
#define LOUD "model.layers.2.mlp.down_proj"

/* One MLP adds far more to the stream than the others, so the layer after it matters least. */
static void write_loud_model(void)
{
    struct model *source = LLAMA(.layers = 4, .is_sharded = true);

    multiply_weight(source, "layers.2.mlp.down_proj", 30);
    write_inputs(source);
}

static size_t planned_bytes(const char *const *words)
{
    return (size_t)number_at(json_result(REQUANT(words)), "/shard_bytes");
}

static size_t shard_bytes(void)
{
    size_t bytes = 0;

    for (const char *const *name = list_files("out"); *name; name++)
        if (matches("*.safetensors", *name) && !strchr(*name, '/'))
            bytes += file_size(text("out/%s", *name));
    return bytes;
}

static double kl_of_output(void)
{
    return number_at(json_result(REQUANT(EVAL("out", "--json"))), "/models/1/kl");
}

Test(raises, the_bytes_go_where_they_lower_the_kl)
{
    for (const char *const *method = LIST("rtn", "smooth", "best"); *method; method++) {
        start_case(*method);
        write_loud_model();
        expect_success(REQUANT(SMOOTH(W4A16, "--method", *method, "--layer", "*.3.*=w8a16")));
        size_t size = shard_bytes();
        double by_hand = kl_of_output();

        json_object *result = json_result(REQUANT(SMOOTH(W4A16, "--method", *method, "--max-size",
                                                         text("%zu", size), "--force", "--json")));
        expect_no_text(json_object_to_json_string(json_at(result, "/raised")), "layers.3.");
        cr_assert_eq(number_at(result, "/shard_bytes"), shard_bytes());
        cr_assert_leq(shard_bytes(), size);
        cr_assert_lt(kl_of_output(), 0.7 * by_hand, "%s", *method);
        EXPECT_SOUND(VERIFY("out"));
    }
}

Test(raises, every_size_is_kept_and_loads)
{
    const struct {
        bool has_experts;
        const char *scheme, *engine;
    } cases[] = {
        { false, "w4a16", "vllm" },         { false, "w8a8", "vllm-ascend" },
        { false, "w8a8-static", "mindie" }, { false, "w8a8-static", "vllm" },
        { false, "fp8", "sglang" },         { true, "w4a8", "vllm-ascend" },
        { true, "w4a8", "mindie" },         { true, "w4a16", "vllm-ascend" },
        { true, "w8a8", "sglang" },         { true, "w8a8-static", "mindie" },
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const char *scheme = cases[i].scheme, *engine = cases[i].engine;
        start_case(text("%s for %s, case %zu", scheme, engine, i));
        write_inputs(cases[i].has_experts ? MIXTURE(.predicts = true) : LLAMA(0));
        size_t least =
            planned_bytes(SMOOTH("--scheme", scheme, "--engine", engine, "--dry-run", "--json"));
        for (size_t spare = 0; spare < 400000; spare = 7 * spare + 1000) {
            expect_success(REQUANT(SMOOTH("--scheme", scheme, "--engine", engine, "--force",
                                          "--max-size", text("%zu", least + spare))));
            cr_assert_leq(shard_bytes(), least + spare, "%s", current_case());
            EXPECT_SOUND(VERIFY("out", "--engine", engine));
        }
        cr_assert_gt(shard_bytes(), least, "%s", current_case());
    }
}

Test(raises, the_bytes_of_dropped_4_bit_tensors_are_spent_too)
{
    write_inputs(MIXTURE(.width = 256));
    expect_success(REQUANT(SMOOTH(W4A8, "--max-size", "1G")));
    size_t most = shard_bytes();

    /* The last raise needs some room, since its count includes the scales that it drops. */
    expect_success(REQUANT(SMOOTH(W4A8, "--max-size", text("%zu", most + 20000), "--force")));
    cr_assert_eq(shard_bytes(), most);
}

Test(raises, mindie_keeps_all_experts_alike)
{
    write_inputs(MIXTURE(0));
    for (const char *const *engine = LIST("vllm-ascend", "mindie"); *engine; engine++) {
        json_object *result = json_result(REQUANT(SMOOTH("--scheme", "w4a8", "--engine", *engine,
                                                         "--max-size", "1G", "--force", "--json")));
        bool has_4_bits = json_object_object_get(json_at(result, "/layers"), "w4a8");
        cr_assert_eq(has_4_bits, !strcmp(*engine, "mindie"));
    }
}

Test(raises, what_the_user_names_is_not_raised)
{
    write_loud_model();
    struct run *run =
        expect_success(REQUANT(SMOOTH(W4A16, "--max-size", "1G", "--layer", LOUD "=w4a16")));

    cr_assert(find_tensor(read_output("out"), LOUD ".weight_packed"));
    expect_text(run->out, "to float");
}

Test(raises, a_size_that_cannot_be_met_is_refused_with_the_least)
{
    write_loud_model();
    size_t least = planned_bytes(SMOOTH("--dry-run", "--json"));

    EXPECT_REFUSAL(REQUANT(SMOOTH("--max-size", text("%zu", least - 1))),
                   text("the least is %zu bytes", least), "--scheme w4a8");
    cr_assert(!exists("out"));
    expect_text(expect_success(REQUANT(SMOOTH("--max-size", text("%zu", least))))->out, "nothing");
    cr_assert_eq(shard_bytes(), least);
    EXPECT_REFUSAL(REQUANT(SMOOTH("--max-size", "1G")), "max-size was");
}

Test(raises, threads_and_kills_change_nothing)
{
    write_loud_model();
    const char *size = text("%zu", planned_bytes(BEST(W4A16, "--dry-run", "--json")) + 20000);
    expect_success(REQUANT(BEST(W4A16, "--max-size", size, "--threads", "5")));
    const char *wanted = fingerprint("out");

    for (int n = 5, struck = true; struck; n *= 2) {
        remove_tree("out");
        struck = REQUANT(BEST(W4A16, "--max-size", size, "--threads", "1"),
                         .fault = text("pwrite:%d:kill", n))
                     ->was_struck;
        expect_success(REQUANT(BEST(W4A16, "--max-size", size)));
        expect_fingerprint("out", wanted);
    }
}

Test(raises, parts_take_the_effects_from_the_statistics)
{
    write_loud_model();
    const char *size = text("%zu", planned_bytes(SMOOTH(W4A16, "--dry-run", "--json")) + 20000);
    expect_success(REQUANT(SMOOTH(W4A16, "--max-size", size)));
    const char *wanted = fingerprint("out");

    remove_tree("out");
    expect_success(REQUANT(CALIBRATE()));
    EXPECT_REFUSAL(REQUANT(FROM_STATS(W4A16, "--max-size", size)), "--for-max-size");
    expect_success(REQUANT(CALIBRATE("--for-max-size")));
    expect_success(REQUANT(FROM_STATS(W4A16, "--max-size", size, "--part", "2/2")));
    expect_success(REQUANT(FROM_STATS(W4A16, "--max-size", size, "--part", "1/2")));
    /* The manifest, which names the calibration, is the last line. */
    cr_assert(!strncmp(fingerprint("out"), wanted, strstr(wanted, MANIFEST_NAME) - wanted));
}

Test(raises, the_command_of_fit_gives_a_folder_that_fits)
{
    write_loud_model();
    write_letter_tokenizer();
    json_object *answer =
        json_result(REQUANT(LIST("fit", "src", "--device-memory", "24G", "--json")));
    cr_assert_null(json_object_object_get(json_at(answer, "/options/1"), "max_size"));

    remove_tree("src");
    write_inputs(LLAMA(.hidden = 512, .intermediate = 2048));
    write_letter_tokenizer();
    answer = json_result(REQUANT(LIST("fit", "src", "--device-memory", "24G", "--json")));
    double half = number_at(answer, "/options/1/weight_bytes");
    double cache = 64 * number_at(answer, "/options/1/kv_bytes_per_token");
    double share = 1 - (number_at(answer, "/allowance_bytes") - (double)GIB) / (24.0 * GIB);
    const char *memory = text("%.0f", ((double)GIB + 0.75 * half + cache) / share);

    answer = json_result(
        REQUANT(LIST("fit", "src", "--device-memory", memory, "--context", "64", "--json")));
    const char *size = strrchr(string_at(answer, "/options/3/max_size_command"), ' ') + 1;
    expect_success(REQUANT(SMOOTH("--max-size", size)));
    cr_assert_leq(shard_bytes(), 0.75 * half);
    cr_assert_gt(shard_bytes(), 0.6 * half);
}

/* ---- By default ---- */

/* In one of many layers, every token has an activation far above the rest that nothing reads. */
static void write_spiky_model(void)
{
    struct model *source = LLAMA(.layers = 30, .dtype = F32);
    struct tensor *down = weight_of(source, "layers.2.mlp.down_proj"),
                  *up = weight_of(source, "layers.2.mlp.up_proj");

    for (size_t i = 0; i < 64; i++) {
        set_value(up, i, 1e4 * value_at(up, i));
        set_value(down, i * 96, 0);
    }
    multiply_weight(source, "layers.2.mlp.down_proj", 10);
    write_inputs(source);
}

Test(raises, an_input_that_makes_most_of_the_error_stays_float)
{
    write_spiky_model();
    size_t plain = planned_bytes(SMOOTH("--dry-run", "--json"));

    expect_text(expect_success(REQUANT(SMOOTH()))->out, "to float     " LOUD);
    cr_assert_lt(shard_bytes(), 1.01 * (double)plain);
    for (const char *const *flag = LIST("--engine=mindie", "--layer=*_proj=w8a8"); *flag; flag++)
        expect_json(json_at(json_result(REQUANT(SMOOTH(*flag, "--force", "--json"))), "/raised"),
                    "{}");
}

/* ---- --max-kl ---- */

static void write_two_texts(void)
{
    write_inputs(LLAMA(0));
    write_text("other.jsonl", "[5, 9, 3, 44, 21, 7, 7, 30]\n[1, 2, 3, 4]\n");
}

Test(raises, a_folder_over_the_kl_cannot_be_loaded_until_it_is_accepted)
{
    write_two_texts();
    EXPECT_FAILURE(REQUANT(BEST("--text", "other.jsonl", "--max-kl", "1e-12")), "over --max-kl");
    expect_unfinished("out");

    struct run *run = REQUANT(BEST("--text", "other.jsonl", "--max-kl", "1", "--json"));
    json_object *by_eval =
        json_result(REQUANT(LIST("eval", "src", "out", "--text", "other.jsonl", "--json")));
    cr_assert_eq(number_at(json_result(run), "/kl"), number_at(by_eval, "/models/1/kl"));
    expect_no_text(run->err, "calibrating");
    cr_assert(!exists(WORK));

    const char *finished = fingerprint("out");
    EXPECT_FAILURE(REQUANT(BEST("--text", "other.jsonl", "--max-kl", "1e-12")), "over --max-kl");
    expect_fingerprint("out", finished);
}

Test(raises, a_kl_that_cannot_be_measured_is_refused_before_work)
{
    write_two_texts();
    EXPECT_REFUSAL(REQUANT(SMOOTH("--max-kl", "1")), "tokenizer");
    EXPECT_REFUSAL(REQUANT(SMOOTH("--max-kl", "1", "--text", "./" IDS)), "calibration text too");
    EXPECT_REFUSAL(REQUANT(SMOOTH("--max-kl", "1", "--text", "absent")), "absent");
    EXPECT_REFUSAL(REQUANT(SMOOTH("--text", "other.jsonl")), "--calib");
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--max-kl", "1", "--part", "1/2")), "without --part");
    cr_assert(!exists("out"));
}
