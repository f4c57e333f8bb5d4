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

void pass_raise_peak(struct pass *pass, float magnitude)
{
    float peak = atomic_load_explicit(&pass->peak, memory_order_relaxed);

    magnitude = isnan(magnitude) ? INFINITY : magnitude;
    while (peak < magnitude && !atomic_compare_exchange_weak(&pass->peak, &peak, magnitude))
        continue;
}

void pass_note_row_peak(struct pass *pass, const float *row, size_t width)
{
    if (pass->measures_peak)
        pass_raise_peak(pass, team_worker(&pass->team)->reader.kernels->max_magnitude(row, width));
}

struct peak_search {
    struct pass *pass;
    struct matrix values;
};

static void note_row(void *context, size_t row)
{
    const struct peak_search *job = context;

    pass_note_row_peak(job->pass, row_of(job->values, row), job->values.cols);
}

void pass_note_peak(struct pass *pass, struct matrix values)
{
    if (pass->measures_peak)
        parallel_for_rows(pass->team.size, values.rows, note_row,
                          &(struct peak_search){ pass, values });
}

void pass_for_rows(const struct pass *pass, parallel_task *task, struct row_job job)
{
    job.pass = pass;
    parallel_for_rows(pass->team.size, job.out.rows, task, &job);
}
