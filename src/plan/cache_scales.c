#include "src/plan/cache_scales.h"

#include <stdlib.h>

#include "src/calibrate/goals.h"
#include "src/plan/format.h"

/* The index of the sublayer whose cache the linear fills; past the last if none that is run. */
static size_t sublayer_of(const struct model *model, const struct linear *linear)
{
    size_t i = 0;

    while (i < calibrated_sublayers(model) && cache_keys_of(&model->sublayers[i]) != linear)
        i++;
    return i;
}

/* Smoothing divides the values, as the input of the output projection. */
static int divide_values(const struct plan *plan, const struct linear_input *input, float *peaks,
                         size_t width, struct error *err)
{
    if (!input || plan->options->method == METHOD_RTN)
        return 0;
    enum goal goal = goal_at(plan->policy, input, outcomes_at(plan, input->index));
    if (goal == GOAL_NONE)
        return 0;

    float *divisors = allocate_floats(input->width);
    int status = read_numbers(plan->statistics->divisors[input->index]->data, goal * input->width,
                              divisors, input->width, err);
    for (size_t row = 0; row < width && !status; row++)
        peaks[row] /= divisors[channel_of(input->map, row)];
    free(divisors);
    return status;
}

/* Returns whether calibration ran the linear, or -1. */
static int read_peaks(const struct plan *plan, const struct linear *keys, float *peaks,
                      struct error *err)
{
    const struct model *model = plan->statistics->model;
    size_t index = sublayer_of(model, table_get(&model->linears.by_name, keys->name));

    if (index == calibrated_sublayers(model))
        return false;
    const struct sublayer *sublayer = &model->sublayers[index];
    if (statistics_read_cache(plan->statistics, sublayer, peaks, err) ||
        divide_values(plan, cache_values_of(sublayer)->output, peaks + keys->rows, keys->rows, err))
        return -1;
    return true;
}

int add_cache_scales(struct plan *plan, const struct planned_linear *planned, struct error *err)
{
    const struct linear *linear = planned->linear;

    if (!plan->options->cache_code || !makes_cached_keys(linear->name))
        return 0;
    float *peaks = allocate(CACHE_HALVES * linear->rows, sizeof *peaks);
    int is_cached = plan->statistics ? read_peaks(plan, linear, peaks, err) : true;
    if (is_cached > 0)
        format_of(plan)->add_cache_scales(plan, planned, peaks);
    free(peaks);
    return is_cached < 0 ? -1 : 0;
}
