/* Gemma 4's mixture, whose experts run beside a dense MLP. The MLP and the router each norm the
 * states for themselves; the sublayer's own norm feeds only the experts. */
#include <math.h>

#include "src/model/blocks/mixture.h"
#include "src/model/products.h"

enum { HIDDEN, INNER, EXPERTS };

/* The first three are as in mlp.c, which runs them. */
enum { GATE, UP, DOWN, MLP_NORM, MLP_OUTPUT_NORM, ROUTER_NORM, ROUTER, EXPERT_SCALES };

// clang-format off
static const struct block_part parts[] = {
    [GATE] = { "mlp.gate_proj", .rows = INNER, .cols = HIDDEN, .reads = MLP_NORM },
    [UP] =   { "mlp.up_proj", .rows = INNER, .cols = HIDDEN, .reads = MLP_NORM },
    [DOWN] = { "mlp.down_proj", .rows = HIDDEN, .cols = INNER, .reads = UP },

    [MLP_NORM] =        { "pre_feedforward_layernorm", PART_NORM, .rows = HIDDEN },
    [MLP_OUTPUT_NORM] = { "post_feedforward_layernorm_1", PART_NORM, .rows = HIDDEN },
    [ROUTER_NORM] =     { "router.scale", PART_VECTOR, .rows = HIDDEN, .is_16_bit = true },
    [ROUTER] =          { "router.proj", .rows = EXPERTS, .cols = HIDDEN, .reads = FLOAT_INPUT },
    [EXPERT_SCALES] =   { "router.per_expert_scale", PART_VECTOR, .rows = EXPERTS,
                          .is_16_bit = true },
};
// clang-format on

static void read_mixture(struct architecture *out, const struct settings *settings)
{
    mixture_block.read(out, settings);
}

static struct block_sizes measure(const struct architecture *sizes)
{
    return (struct block_sizes){
        .of = { [HIDDEN] = sizes->hidden,
                [INNER] = sizes->intermediate,
                [EXPERTS] = sizes->routing.experts },
        .pool_width =
            2 * sizes->hidden + sizes->routing.experts + mlp_block.measure(sizes).pool_width,
    };
}

static int route(struct pass *pass, const struct module *modules, struct error *err)
{
    const struct architecture *sizes = pass->architecture;
    struct worker *worker = team_worker(&pass->team);
    struct matrix x = pass_take(pass, pass->hidden.rows, sizes->hidden);
    struct pick *picks = picks_of_batch(pass);

    if (apply_norm(pass, &modules[ROUTER_NORM], sizes->epsilon, pass->hidden, x, err))
        return -1;
    scale_all(x.values, x.rows * x.cols, 1 / sqrtf((float)sizes->hidden));
    if (route_batch(pass, &modules[ROUTER], NULL, x, err) ||
        reader_read_at(&worker->reader, modules[EXPERT_SCALES].weight, 0, worker->scratch,
                       sizes->routing.experts, err))
        return -1;
    for (size_t i = 0; i < x.rows * sizes->routing.top_k; i++)
        picks[i].weight *= worker->scratch[picks[i].expert];
    return 0;
}

static int run(struct pass *pass, const struct block *block, struct matrix experts_input,
               struct matrix out, struct error *err)
{
    const struct module *modules = block->modules;
    double epsilon = pass->architecture->epsilon;
    struct matrix x = pass_take(pass, experts_input.rows, experts_input.cols);

    if (route(pass, modules, err) ||
        apply_norm(pass, &modules[MLP_NORM], epsilon, pass->hidden, x, err) ||
        mlp_block.run(pass, block, x, out, err))
        return -1;
    pass_note_peak(pass, out);
    return apply_norm(pass, &modules[MLP_OUTPUT_NORM], epsilon, out, out, err);
}

const struct block_kind parallel_mixture_block = { parts,
                                                   COUNT_OF(parts),
                                                   .fingerprint = 7,
                                                   .name = "",
                                                   .has_experts = true,
                                                   .read = read_mixture,
                                                   .measure = measure,
                                                   .run = run };
