/* How often calibration reads the weights of routed experts, which are most of a large model. */
#include <stdlib.h>

#include "tests/support/calibration.h"
#include "tests/support/mixture.h"

SUITE(expert_reads);

/* The place in the one shard of a tensor's middle, which no neighbour's read reaches. */
static size_t middle_of(const char *name)
{
    struct bytes file = read_file("src/model.safetensors");
    size_t size = load_code(I64, file.data, 0);
    json_object *entry = json_at(parse_strict_json(file.data + 8, size), text("/%s", name));

    cr_assert(entry, "%s", name);
    return 8 + size + (count_at(entry, "/data_offsets/0") + count_at(entry, "/data_offsets/1")) / 2;
}

static size_t times_read(const char *name, const char *log)
{
    size_t middle = middle_of(name), times = 0;

    for (char *line = read_file(log).data; *line; line++) {
        size_t offset = strtoull(line, &line, 10), size = strtoull(line, &line, 10);
        times += offset <= middle && middle < offset + size;
    }
    return times;
}

static void calibrate_on(size_t samples, const char *log)
{
    write_ids(samples, 100);
    remove_tree(STATS);
    expect_success(REQUANT(CALIBRATE("--threads", "1", "--samples", text("%zu", samples)),
                           .variable = text("READ_LOG=%s", log)));
}

/* The search reads rows of every down_proj, and of the first few experts' other weights; as many
 * for any text. The long text is several batches, of which each expert's share is less than one.
 * The probes read a weight once more, if they reach it. */
Test(expert_reads, the_forward_pass_reads_each_routed_expert_once)
{
    struct model *source = MIXTURE(.experts = 16, .hidden = 256, .width = 384);
    const char *shared = "model.layers.1.mlp.shared_experts.up_proj.weight";

    fill(get_tensor(source, "model.layers.1.mlp.gate.e_score_correction_bias"), 0);
    write_model(source, "src");
    calibrate_on(16, "short");
    calibrate_on(64, "long");
    cr_assert_geq(times_read(shared, "long"), times_read(shared, "short") + 2);
    EACH_TENSOR (tensor, source) {
        if (!matches("*.experts.*", tensor->name))
            continue;
        size_t times = times_read(tensor->name, "long");
        cr_assert(times >= 1 && times <= times_read(tensor->name, "short") + 1, "%s: %zu times",
                  tensor->name, times);
    }
}

/* A mapping would stop every other thread when it is removed. */
Test(expert_reads, running_a_model_maps_no_weights)
{
    write_inputs(MIXTURE(.hidden = 256));
    expect_success(REQUANT(CALIBRATE(), .variable = "MAPPING_LOG=calibrating"));
    expect_success(REQUANT(QUANTIZE(), .variable = "MAPPING_LOG=rounding"));
    cr_assert(exists("rounding") && !exists("calibrating"));
}
