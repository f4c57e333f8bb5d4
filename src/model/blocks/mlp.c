/* The gated MLP, down(activation(gate(x)) * up(x)): a dense layer's, and an expert's. */
#include "quant/layer_math.h"
#include "src/model/products.h"

enum { HIDDEN, INNER };
enum { GATE, UP, DOWN };

// clang-format off
static const struct block_part parts[] = {
    [GATE] = { "gate_proj", .rows = INNER, .cols = HIDDEN, .reads = BLOCK_INPUT, .bias = BIAS_MLP,
               .usage = { ROLE_PROJECTION, SPLIT_ROWS, .fused = "gate_up_proj" } },
    [UP] =   { "up_proj", .rows = INNER, .cols = HIDDEN, .reads = BLOCK_INPUT, .bias = BIAS_MLP,
               .usage = { ROLE_PROJECTION, SPLIT_ROWS, .fused = "gate_up_proj" } },
    [DOWN] = { "down_proj", .rows = HIDDEN, .cols = INNER, .reads = UP, .writes = SPACE_STREAM,
               .bias = BIAS_MLP, .has_long_tail = true,
               .usage = { ROLE_PROJECTION, .split = SPLIT_COLUMNS } },
};
// clang-format on

static struct block_sizes sizes_with(const struct architecture *sizes, uint64_t inner)
{
    return (struct block_sizes){ { [HIDDEN] = sizes->hidden, [INNER] = inner },
                                 .pool_width = 2 * inner,
                                 .fixed_parts =
                                     sizes->family->gating == GATING_CLAMPED ? 1u << UP : 0 };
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

static void apply_gate(void *context, size_t token)
{
    const struct row_job *job = context;
    const struct architecture *sizes = job->pass->architecture;
    float *gate = row_of(job->out, token);
    const float *up = row_of(job->in, token);
    size_t n = job->out.cols;

    if (sizes->family->gating == GATING_CLAMPED)
        gate_clamped(gate, up, n, sizes->clamped);
    else if (sizes->family->gating == GATING_GELU)
        gate_by_gelu(gate, up, n);
    else
        gate_by_silu(gate, up, n);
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
    pass_for_rows(pass, apply_gate, (struct row_job){ gate, .in = up });
    pass_drop(pass, up);
    return project_to_stream(pass, &modules[DOWN], gate, out, err);
}

const struct block_kind mlp_block = { parts, COUNT_OF(parts), .fingerprint = 1,
                                      .measure = measure_dense, .run = run };
const struct block_kind routed_expert_block = { parts, COUNT_OF(parts), .fingerprint = 1,
                                                .measure = measure_routed, .run = run };
const struct block_kind shared_expert_block = { parts, COUNT_OF(parts), .fingerprint = 1,
                                                .measure = measure_shared, .run = run };
