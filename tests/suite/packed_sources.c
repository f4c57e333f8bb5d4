/* 4-bit sources: what is refused, and what the commands say of them. tests/interop and
 * tests/loaders compare their values with their makers' decoders. */
#include <math.h>
#include <string.h>

#include "tests/support/expect.h"

#define MODULE "model.layers.0.mlp.down_proj"
#define COMPRESSED(weights)                                                      \
    "{'quant_method': 'compressed-tensors', 'config_groups': {'g': {'targets': " \
    "['re:.*0.mlp.down_proj'], 'weights': " weights "}}}"

enum { ROWS = 64, COLS = 96, MOST_PARTS = 6 };

SUITE(packed_sources);

struct part {
    const char *leaf;
    enum dtype dtype;
    struct shape shape;
};

enum sample_id { INT4, AWQ, GPTQ, NVFP4, MODELOPT, DEEPSEEK, ASCEND, SAMPLE_COUNT };

/* The down_proj of LLAMA(), in each encoding. */
static const struct sample {
    const char *encoding, *rules;
    struct part parts[MOST_PARTS];
} samples[SAMPLE_COUNT] = {
    [INT4] = { "INT4 in groups of 32, with zero points, with g_idx",
               COMPRESSED(
                   "{'num_bits': 4, 'group_size': 32, 'symmetric': false, 'actorder': 'group'}"),
               { { "weight_packed", I32, { 2, { ROWS, COLS / 8 } } },
                 { "weight_scale", BF16, { 2, { ROWS, COLS / 32 } } },
                 { "weight_zero_point", I32, { 2, { ROWS / 8, COLS / 32 } } },
                 { "weight_g_idx", I32, { 1, { COLS } } },
                 { "weight_shape", I32, { 1, { 2 } } } } },
    [AWQ] = { "AWQ INT4 in groups of 32, with zero points",
              "{'quant_method': 'awq', 'bits': 4, 'group_size': 32}",
              { { "qweight", I32, { 2, { COLS, ROWS / 8 } } },
                { "scales", F16, { 2, { COLS / 32, ROWS } } },
                { "qzeros", I32, { 2, { COLS / 32, ROWS / 8 } } } } },
    [GPTQ] = { "GPTQ INT8 in groups of 32, with zero points, with g_idx",
               "{'quant_method': 'gptq', 'bits': 8, 'group_size': 32, 'desc_act': true}",
               { { "qweight", I32, { 2, { COLS / 4, ROWS } } },
                 { "scales", F16, { 2, { COLS / 32, ROWS } } },
                 { "qzeros", I32, { 2, { COLS / 32, ROWS / 4 } } },
                 { "g_idx", I32, { 1, { COLS } } } } },
    [NVFP4] = { "NVFP4 in groups of 16",
                COMPRESSED(
                    "{'num_bits': 4, 'type': 'float', 'group_size': 16}, 'input_activations': "
                    "{'num_bits': 4, 'type': 'float', 'group_size': 16}"),
                { { "weight_packed", U8, { 2, { ROWS, COLS / 2 } } },
                  { "weight_scale", E4M3, { 2, { ROWS, COLS / 16 } } },
                  { "weight_global_scale", F32, { 1, { 1 } } } } },
    [MODELOPT] = { "NVFP4 in groups of 16",
                   "{'quant_method': 'modelopt', 'quant_algo': 'NVFP4'}",
                   { { "weight", U8, { 2, { ROWS, COLS / 2 } } },
                     { "weight_scale", E4M3, { 2, { ROWS, COLS / 16 } } },
                     { "weight_scale_2", F32, { 0 } } } },
    [DEEPSEEK] = { "MXFP4 in groups of 32",
                   "{'quant_method': 'fp8', 'expert_dtype': 'fp4'}",
                   { { "weight", I8, { 2, { ROWS, COLS / 2 } } },
                     { "scale", E8M0, { 2, { ROWS, COLS / 32 } } } } },
    [ASCEND] = { "INT4 in groups of 32",
                 NULL,
                 { { "weight", I8, { 2, { ROWS / 2, COLS } } },
                   { "weight_scale_second", F32, { 2, { ROWS, COLS / 32 } } },
                   { "weight_scale", F32, { 2, { ROWS, 1 } } } } },
};

static struct tensor *part_named(const struct model *model, const char *leaf)
{
    return get_tensor(model, text(MODULE ".%s", leaf));
}

static void remove_tensor(struct model *model, const struct tensor *gone)
{
    struct tensor *before = model->first;

    while (before->next != gone)
        before = before->next;
    before->next = gone->next;
    if (model->last == gone)
        model->last = before;
}

static void add_part(struct model *model, struct part part)
{
    struct tensor *tensor =
        add_random(model, text(MODULE ".%s", part.leaf), part.dtype, part.shape);

    if (strstr(part.leaf, "scale"))
        fill(tensor, 0x1p-6);
    for (size_t i = 0; strstr(part.leaf, "g_idx") && i < element_count(part.shape); i++)
        set_value(tensor, i, (double)(i % 3));
    for (size_t i = 0; strstr(part.leaf, "shape") && i < 2; i++)
        set_value(tensor, i, i ? COLS : ROWS);
}

static struct model *make_source(enum sample_id id)
{
    struct model *model = LLAMA(0);

    remove_tensor(model, part_named(model, "weight"));
    for (const struct part *part = samples[id].parts; part->leaf; part++)
        add_part(model, *part);
    if (samples[id].rules)
        set_config(model, "/quantization_config", samples[id].rules);
    return model;
}

/* Without a quantization_config it is an Ascend folder, whose INT8 layers are dynamic. */
static void write_source(const struct model *model)
{
    const char *description = "{'version': '1.0.0', 'group_size': 32";

    write_model(model, "src");
    if (json_object_object_get(model->config, "quantization_config"))
        return;
    EACH_TENSOR (tensor, model) {
        const char *type = tensor->scale || tensor->is_part ? "W8A8_DYNAMIC" : "FLOAT";
        description = text("%s, '%s': '%s'", description, tensor->name,
                           matches(MODULE ".*", tensor->name) ? "W4A8_DYNAMIC" : type);
    }
    write_text("src/quant_model_description.json", requoted(text("%s}", description)));
}

Test(packed_sources, inspect_names_them_and_verify_says_what_it_leaves_out)
{
    for (enum sample_id id = 0; id < SAMPLE_COUNT; id++) {
        start_case(samples[id].encoding);
        write_source(make_source(id));
        json_object *result = json_result(REQUANT(LIST("inspect", "src", "--json")));
        expect_json(json_object_object_get(result, "parameters_by_encoding"),
                    text("{'%s': %d}", samples[id].encoding, ROWS * COLS));
        expect_text(expect_success(REQUANT(LIST("verify", "src")))->out,
                    "not checked: whether the server and the device run its packed layers");
    }
}

Test(packed_sources, a_missing_part)
{
    for (enum sample_id id = 0; id < SAMPLE_COUNT; id++)
        for (const struct part *part = samples[id].parts + 1; part->leaf; part++) {
            start_case(text("%s without %s", samples[id].encoding, part->leaf));
            struct model *source = make_source(id);
            remove_tensor(source, part_named(source, part->leaf));
            write_source(source);
            EXPECT_EARLY_REFUSAL(CONVERT(), "src/model.safetensors", MODULE);
        }
}

Test(packed_sources, a_part_of_another_shape)
{
    for (enum sample_id id = 0; id < SAMPLE_COUNT; id++)
        for (const struct part *part = samples[id].parts; part->leaf; part++) {
            start_case(text("%s with a longer %s", samples[id].encoding, part->leaf));
            struct model *source = make_source(id);
            struct part longer = *part;
            longer.shape.rank += !longer.shape.rank;
            longer.shape.dims[longer.shape.rank - 1] += 16;
            remove_tensor(source, part_named(source, part->leaf));
            add_part(source, longer);
            write_source(source);
            EXPECT_EARLY_REFUSAL(CONVERT(), "src/model.safetensors", MODULE);
        }
}

Test(packed_sources, a_group_index_out_of_range)
{
    static const int groups[] = { -1, COLS / 32 };

    EACH (group, groups) {
        struct model *int4 = make_source(INT4), *gptq = make_source(GPTQ);
        set_value(part_named(int4, "weight_g_idx"), 95, *group);
        set_value(part_named(gptq, "g_idx"), 7, *group);
        write_source(int4);
        EXPECT_EARLY_REFUSAL(CONVERT(), MODULE ".weight_g_idx", "element 95", "3 groups");
        write_source(gptq);
        EXPECT_EARLY_REFUSAL(QUANTIZE(), MODULE ".g_idx", "element 7", "3 groups");
    }
}

Test(packed_sources, parts_that_change_what_the_codes_mean)
{
    static const struct {
        enum sample_id id;
        struct part part;
    } cases[] = { { MODELOPT, { "pre_quant_scale", BF16, { 1, { COLS } } } },
                  { AWQ, { "act.scales", F16, { 1, { COLS } } } },
                  { AWQ, { "g_idx", I32, { 1, { COLS } } } },
                  { NVFP4, { "weight_zero_point", E4M3, { 2, { ROWS, COLS / 16 } } } },
                  { ASCEND, { "weight_offset", F32, { 2, { ROWS, 1 } } } } };

    EACH (item, cases) {
        start_case(item->part.leaf);
        struct model *source = make_source(item->id);
        add_part(source, item->part);
        write_source(source);
        EXPECT_EARLY_REFUSAL(CONVERT(), item->part.leaf);
    }
}

Test(packed_sources, a_scale_that_is_not_finite)
{
    for (enum sample_id id = 0; id < SAMPLE_COUNT; id++) {
        start_case(samples[id].encoding);
        struct model *source = make_source(id);
        struct tensor *scale = part_named(source, samples[id].parts[1].leaf);
        memset(scale->data + 5 * dtype_bytes(scale->dtype), 0xff, dtype_bytes(scale->dtype));
        write_source(source);
        EXPECT_REFUSAL(REQUANT(CONVERT()), scale->name, "NaN or infinity (element 5)");
        expect_text(REQUANT(LIST("verify", "src"))->out, "element 5, and a scale must be finite;");
    }
}

Test(packed_sources, verify_takes_scales_of_zero_and_below)
{
    struct model *source = make_source(GPTQ);

    set_value(part_named(source, "scales"), 0, 0);
    set_value(part_named(source, "scales"), 1, -0.5);
    write_source(source);
    expect_success(REQUANT(LIST("verify", "src")));
}

Test(packed_sources, a_description_beside_the_config_is_read_and_not_copied)
{
    static const struct {
        enum sample_id id;
        const char *file, *text;
    } cases[] = {
        { AWQ, "quant_config.json", "{'w_bit': 4, 'q_group_size': 32, 'version': 'GEMM'}" },
        { GPTQ, "quantize_config.json", "{'bits': 8, 'group_size': 32}" },
        { MODELOPT, "hf_quant_config.json", "{'quantization': {'quant_algo': 'NVFP4'}}" }
    };

    EACH (item, cases) {
        start_case(item->file);
        struct model *source = make_source(item->id);
        json_object_object_del(source->config, "quantization_config");
        write_model(source, "src");
        write_text(text("src/%s", item->file), requoted(item->text));
        expect_success(REQUANT(CONVERT()));
        expect_layout(part_named(read_output("out"), "weight"), BF16, SHAPE(ROWS, COLS));
        cr_assert_not(exists(text("out/%s", item->file)));
    }
}

Test(packed_sources, a_gptq_bias_of_zeros_stays_if_the_config_has_biases)
{
    for (int has_biases = 0; has_biases < 2; has_biases++) {
        start_case(has_biases ? "mlp_bias" : "no mlp_bias");
        struct model *source = make_source(GPTQ);
        fill(add_random(source, MODULE ".bias", BF16, SHAPE(ROWS)), 0);
        set_config(source, "/mlp_bias", has_biases ? "true" : "false");
        write_source(source);
        expect_success(REQUANT(CONVERT()));
        cr_assert_eq(find_tensor(read_output("out"), MODULE ".bias") != NULL, has_biases);
    }
}

Test(packed_sources, int8_beside_int4_keeps_its_codes)
{
    static const char name[] = "model.layers.1.mlp.down_proj.weight";
    struct model *source = make_source(ASCEND);

    remove_tensor(source, get_tensor(source, name));
    struct tensor *int8 = add_encoded(
        source, name, (struct encoding){ I8, BF16, 1, 0, "weight_scale" }, SHAPE(ROWS, COLS));
    write_source(source);
    EXPECT_REMARK(REQUANT(QUANTIZE("--engine", "vllm")), "own codes: 1 layer", "rounded again",
                  MODULE);
    struct model *output = read_output("out");
    expect_layout(part_named(output, "weight"), I8, SHAPE(ROWS, COLS));
    cr_assert_arr_eq(get_tensor(output, name)->data, int8->data, tensor_bytes(int8));
}

Test(packed_sources, eval_names_inputs_that_it_does_not_round)
{
    write_text("ids.jsonl", "{\"input_ids\": [1, 2, 3, 4]}\n");
    for (enum sample_id id = NVFP4; id <= MODELOPT; id++) {
        write_source(make_source(id));
        EXPECT_REMARK(REQUANT(LIST("eval", "src", "--text", "ids.jsonl")), "inputs to NVFP4",
                      "not simulated");
    }
}
