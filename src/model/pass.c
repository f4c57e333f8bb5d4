#include "src/model/pass.h"

#include <assert.h>
#include <math.h>

void pass_restart(struct pass *pass)
{
    pass->pool_used = 0;
    pass->activation_count = 0;
}

struct matrix pass_take(struct pass *pass, size_t rows, size_t cols)
{
    struct matrix taken = matrix_of(pass->pool + pass->pool_used, rows, cols);

    pass->pool_used += round_up(rows * cols, POOL_ALIGNMENT);
    assert(pass->pool_used <= pass->pool_size);
    return taken;
}

void pass_drop(struct pass *pass, struct matrix taken)
{
    pass->pool_used = taken.values - pass->pool;
}

void pass_record(struct pass *pass, struct activations activations)
{
    assert(pass->activation_count < MAX_PASS_INPUTS);
    pass->activations[pass->activation_count++] = activations;
}

void pass_note_peak(struct pass *pass, struct matrix values)
{
    const struct kernels *kernels = pass->team.workers[0].reader.kernels;
    float peak = pass->peak;

    if (!pass->measures_peak)
        return;
#pragma omp parallel for reduction(max : peak) num_threads(pass->team.size)
    for (size_t row = 0; row < values.rows; row++) {
        float most = kernels->max_magnitude(row_of(values, row), values.cols);
        peak = isnan(most) ? INFINITY : fmaxf(peak, most);
    }
    pass->peak = peak;
}
