#include "quant/layer_math.h"
#include "src/model/blocks.h"

int run_mlp(struct forward *forward, const struct mlp *mlp, const uint32_t *tokens, struct matrix x,
            struct matrix out, struct error *err)
{
    struct matrix gate = forward_take(forward, x.rows, mlp->inner->width);
    struct matrix up = forward_take(forward, x.rows, mlp->inner->width);

    if (forward_project(forward, x, (struct projection[]){ { &mlp->gate, gate }, { &mlp->up, up } },
                        2, err))
        return -1;
#pragma omp parallel for num_threads(forward->team.size)
    for (size_t token = 0; token < x.rows; token++)
        gate_by_silu(row_of(gate, token), row_of(up, token), gate.cols);
    forward_drop(forward, up);
    return forward_project_out(forward, &(struct sighting){ mlp->inner, gate, tokens, out }, err);
}
