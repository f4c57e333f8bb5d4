#include "src/plan/folds.h"

/* Other text will give larger activations than ours did. */
#define NEAR_F16_LIMIT (65504.0f / 2)

struct decision decide_at(const struct plan *plan, const struct module *consumer,
                          const struct outcome *outcomes)
{
    struct input_errors errors = { outcomes[GOAL_STATIC].error, outcomes[GOAL_DYNAMIC].error };

    return decide(plan->policy, consumer->linear->name, &errors);
}

enum goal goal_at(const struct plan *plan, const struct place *place,
                  const struct outcome *outcomes)
{
    enum goal goal = GOAL_COUNT;

    for (size_t i = 0; i < place->consumer_count; i++) {
        const struct scheme *scheme = decide_at(plan, place->consumers[i], outcomes).scheme;
        if (is_static(scheme))
            return GOAL_STATIC;
        /* The divisors are searched against INT8's error. FP8's is relative, and gains nothing. */
        if (scheme && !has_codes(scheme, CODE_E4M3) && goal != GOAL_DYNAMIC)
            goal = is_weight_only(scheme) ? GOAL_WEIGHTS : GOAL_DYNAMIC;
    }
    return goal;
}

static void fold_vector(struct plan *plan, const struct tensor *vector, struct fold fold)
{
    if (vector)
        table_add(&plan->vector_folds, vector->name, arena_copy(&plan->arena, &fold, sizeof fold));
}

static void fold_place(struct plan *plan, const struct place *place, struct divisors divisors)
{
    struct fold producer = { .rows = divisors, .map = place->map };

    for (size_t i = 0; i < place->consumer_count; i++)
        plan_linear(plan, place->consumers[i]->linear->name)->fold.columns = divisors;
    if (place->norm) {
        fold_vector(plan, place->norm->weight, producer);
        fold_vector(plan, place->norm->bias, producer);
    } else {
        struct fold *fold = &plan_linear(plan, place->module->linear->name)->fold;
        fold->rows = divisors;
        fold->map = place->map;
        fold_vector(plan, place->module->bias, producer);
    }
    plan->widest_row = MAX(plan->widest_row, place->width);
}

static void set_input_grids(struct plan *plan, const struct place *place, struct range range)
{
    for (size_t i = 0; i < place->consumer_count; i++)
        plan_linear(plan, place->consumers[i]->linear->name)->input_grid =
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
    for (size_t i = 0; i < model->block_count; i++)
        note_peak(&near_limit, model->blocks[i].name, statistics->peaks[i]);
    for (size_t i = 0; i < model->places.count; i++) {
        const struct place *place = model->places.items[i];
        enum goal goal = goal_at(plan, place, outcomes_at(plan, i));
        struct range range = goal == GOAL_COUNT ? statistics->summaries[i].outcomes[0][0].range
                                                : outcomes_at(plan, i)[goal].range;
        const struct stored_tensor *stored = statistics->divisors[i]->data;
        if (goal != GOAL_COUNT && plan->options->method == METHOD_SMOOTH)
            fold_place(plan, place,
                       (struct divisors){ stored->file,
                                          stored->offset + goal * place->width * sizeof(float),
                                          place->width });
        set_input_grids(plan, place, range);
        note_peak(&near_limit, place->name, range_magnitude(range));
    }
    if (plan->dtype == DTYPE_F16 && near_limit.count)
        report_warning(reporter,
                       "activations come near FP16's limit of 65504, or pass it, in %s; the model "
                       "may give NaN in FP16, so use --dtype bf16 if the device has it",
                       near_limit.text);
}
