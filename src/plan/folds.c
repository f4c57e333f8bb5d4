#include "src/plan/folds.h"

#include "src/calibrate/goals.h"
#include "src/calibrate/statistics_report.h"

/* Other text will give larger activations than ours did. */
#define NEAR_F16_LIMIT (65504.0f / 2)

static void fold_vector(struct plan *plan, const struct tensor *vector, struct fold fold)
{
    if (vector)
        table_add(&plan->vector_folds, vector->name, arena_copy(&plan->arena, &fold, sizeof fold));
}

static void fold_input(struct plan *plan, const struct linear_input *input,
                       struct divisors divisors)
{
    struct fold producer = { .rows = divisors, .map = input->map };

    for (size_t i = 0; i < input->consumer_count; i++)
        plan_linear(plan, input->consumers[i]->linear->name)->fold.columns = divisors;
    fold_vector(plan, input->producer->bias, producer);
    if (is_normed(input)) {
        producer.offset = input->producer->offset;
        fold_vector(plan, input->producer->weight, producer);
    } else {
        struct fold *fold = &plan_linear(plan, input->producer->linear->name)->fold;
        fold->rows = divisors;
        fold->map = input->map;
    }
    plan->widest_row = MAX(plan->widest_row, input->width);
}

static void set_input_grids(struct plan *plan, const struct linear_input *input, struct range range)
{
    for (size_t i = 0; i < input->consumer_count; i++)
        plan_linear(plan, input->consumers[i]->linear->name)->input_grid =
            input_grid_for(plan->policy, range);
}

static void note_peak(struct name_list *near_limit, const char *name, float peak)
{
    char text[256];

    snprintf(text, sizeof text, "%s (%.0f)", name, peak);
    if (peak > NEAR_F16_LIMIT)
        name_list_add(near_limit, text);
}

void assign_folds(struct plan *plan, struct reporter *reporter)
{
    const struct statistics *statistics = plan->statistics;
    const struct model *model = statistics->model;
    struct name_list near_limit = { 0 };

    statistics_report(statistics, reporter);
    for (size_t i = 0; i < calibrated_sublayers(model); i++)
        note_peak(&near_limit, model->sublayers[i].name, statistics->peaks[i]);
    for (size_t i = 0; i < model->inputs.count; i++) {
        const struct linear_input *input = model->inputs.items[i];
        enum goal goal = goal_at(plan->policy, input, outcomes_at(plan, i));
        struct range range = goal == GOAL_NONE ? statistics->summaries[i].plain[GOAL_DYNAMIC].range
                                               : outcomes_at(plan, i)[goal].range;
        const struct stored_tensor *stored = statistics->divisors[i]->data;
        if (input->producer && goal != GOAL_NONE && plan->options->method == METHOD_SMOOTH)
            fold_input(plan, input,
                       (struct divisors){ stored->file,
                                          stored->offset + goal * input->width * sizeof(float),
                                          input->width });
        set_input_grids(plan, input, range);
        note_peak(&near_limit, input->name, range_magnitude(range));
    }
    if (plan->dtype == DTYPE_F16 && near_limit.count)
        report_warning(reporter,
                       "activations come near FP16's limit of 65504, or pass it, in %s; the model "
                       "may give NaN in FP16, so use --dtype bf16 if the device has it",
                       near_limit.text);
}
