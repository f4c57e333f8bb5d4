/* The gated MLP, down(silu(gate(x)) * up(x)): a dense layer's, and an expert's. */
#include "quant/layer_math.h"
#include "src/model/products.h"

enum { HIDDEN, INNER };
enum { GATE, UP, DOWN };

static const struct block_part parts[] = {
    [GATE] = { "gate_proj",
               PART_LINEAR,
               INNER,
               HIDDEN,
               BLOCK_INPUT,
               SPACE_FIXED,
               { ROLE_PROJECTION, SPLIT_ROWS, "gate_up_proj" },
               .bias = BIAS_MLP },
    [UP] = { "up_proj",
             PART_LINEAR,
             INNER,
             HIDDEN,
             BLOCK_INPUT,
             SPACE_FIXED,
             { ROLE_PROJECTION, SPLIT_ROWS, "gate_up_proj" },
             .bias = BIAS_MLP },
    [DOWN] = { "down_proj",
               PART_LINEAR,
               HIDDEN,
               INNER,
               UP,
               SPACE_STREAM,
               { ROLE_PROJECTION, SPLIT_COLUMNS, NULL },
               BIAS_MLP,
               .has_long_tail = true },
};

static struct block_sizes sizes_with(const struct architecture *sizes, uint64_t inner)
{
    return (struct block_sizes){ { [HIDDEN] = sizes->hidden, [INNER] = inner },
                                 .pool_width = 2 * inner };
}

static struct block_sizes measure_dense(const struct architecture *sizes)
{
    return sizes_with(sizes, sizes->intermediate);
}

static struct block_sizes measure_routed(const struct architecture *sizes)
{
    return sizes_with(sizes, sizes->expert_width);
}

static struct block_sizes measure_shared(const struct architecture *sizes)
{
    return sizes_with(sizes, sizes->shared_width);
}

static int run(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err)
{
    const struct module *modules = block->modules;
    struct matrix gate = pass_take(pass, x.rows, modules[GATE].linear->rows);
    struct matrix up = pass_take(pass, x.rows, gate.cols);
    struct projection gate_and_up[] = { { &modules[GATE], gate }, { &modules[UP], up } };

    if (project(pass, x, gate_and_up, COUNT_OF(gate_and_up), err))
        return -1;
#pragma omp parallel for num_threads(pass->team.size)
    for (size_t token = 0; token < x.rows; token++)
        gate_by_silu(row_of(gate, token), row_of(up, token), gate.cols);
    pass_drop(pass, up);
    return project_to_stream(pass, &modules[DOWN], gate, out, err);
}

const struct block_kind mlp_block = { parts, COUNT_OF(parts), 1, NULL, measure_dense, run };
const struct block_kind routed_expert_block = {
    parts, COUNT_OF(parts), 1, NULL, measure_routed, run
};
const struct block_kind shared_expert_block = {
    parts, COUNT_OF(parts), 1, NULL, measure_shared, run
};
