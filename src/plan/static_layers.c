#include "src/plan/static_layers.h"

#include <math.h>

#include "src/target/mindie.h"

/* By the measured errors of the place's outputs. Those cannot show the clipping of what other text
 * will bring, and down_proj's input has by far the longest tail, so there static must be all but
 * free. */
static bool is_ruined(const struct place *place, const struct outcome *outcomes)
{
    float fixed = outcomes[GOAL_STATIC].error, dynamic = outcomes[GOAL_DYNAMIC].error;

    return ends_with(place->name, ".down_proj") ? fixed > 1.1f * dynamic
                                                : fixed > fmaxf(0.08f, 2 * dynamic);
}

static bool has_experts(const struct plan *plan)
{
    for (size_t i = 0; i < plan->linears.all.count; i++)
        if (experts_prefix(plan->linears.all.items[i].name))
            return true;
    return false;
}

/* MindIE gives all attention one scheme, and takes a prediction layer either like the others or
 * wholly in float. With no ranges for it, that leaves float. */
static void leave_predictor_float(struct plan *plan, struct reporter *reporter)
{
    const struct plan_options *options = plan->options;
    bool may_be_mindie = options->target.engine ? options->target.engine == ENGINE_MINDIE
                                                : is_ascend_format(options->format);
    bool is_changed = false;

    if (!may_be_mindie || !is_static(options->scheme) || plan->is_repack)
        return;
    for (size_t i = 0; i < plan->linears.all.count; i++) {
        struct decision *decision = &plan->decisions[i];
        if (decision->scheme && !decision->is_chosen &&
            is_mtp(plan->linears.all.items[i].name, plan->source->config)) {
            decision->scheme = NULL;
            is_changed = true;
        }
    }
    if (is_changed)
        report_note(reporter, "the prediction layer stays float: it is not calibrated, and MindIE "
                              "cannot mix dynamic attention with static");
}

static bool can_mix(const struct plan *plan)
{
    return target_mixes_schemes(&plan->options->target);
}

static bool is_pinned(const struct plan *plan, const char *name)
{
    return plan->options->target.engine == ENGINE_MINDIE && is_latent_projection(name) &&
           mindie_joins_latent_projections(plan->source->config);
}

static const struct scheme *fallback_scheme(const struct plan *plan)
{
    return can_mix(plan) ? DEFAULT_SCHEME : NULL;
}

const struct scheme *settled_scheme(const struct plan *plan, const struct place *place,
                                    const struct module *consumer, const struct outcome *outcomes)
{
    const struct decision *decision = decision_for(plan, consumer);

    if (!decision->is_demoted && !is_static(decision->scheme))
        return decision->scheme;
    if (decision->is_chosen || decision->is_pinned || !is_ruined(place, outcomes))
        return scheme_with(CODE_INT8, CODE_INT8, true);
    return fallback_scheme(plan);
}

static void spare_measured_layers(struct plan *plan, struct reporter *reporter)
{
    const struct model *model = plan->statistics->model;
    struct name_list pinned = { 0 };

    for (size_t i = 0; i < model->places.count; i++) {
        const struct place *place = model->places.items[i];

        for (size_t k = 0; k < place->consumer_count; k++) {
            struct decision *decision = decision_for(plan, place->consumers[k]);
            decision->is_demoted &=
                !is_static(settled_scheme(plan, place, place->consumers[k], outcomes_at(plan, i)));
            if (decision->is_pinned && is_ruined(place, outcomes_at(plan, i)))
                name_list_add(&pinned, place->consumers[k]->linear->name);
        }
    }
    if (pinned.count)
        report_warning(reporter,
                       "static scales give a large error in %s, but MindIE cannot load these in "
                       "float; check the result with `requant eval`, or use --scheme w8a8",
                       pinned.text);
}

void settle_static_layers(struct plan *plan, struct reporter *reporter)
{
    bool is_moe = has_experts(plan);

    if (is_moe)
        leave_predictor_float(plan, reporter);
    for (size_t i = 0; i < plan->linears.all.count; i++) {
        struct decision *decision = &plan->decisions[i];
        const char *name = plan->linears.all.items[i].name;
        bool is_guess = plan->awaits_statistics && !is_mtp(name, plan->source->config);
        /* Huawei's recipe. Experts cannot be static, and MindIE gives all MLPs one scheme. */
        if (is_static(decision->scheme) && is_moe && !is_attention(name) && !decision->is_chosen)
            decision->scheme = DEFAULT_SCHEME;
        decision->is_pinned = is_static(decision->scheme) && is_pinned(plan, name);
        /* A guess errs towards the larger output: static, unless the fallback is float. */
        decision->is_demoted = is_static(decision->scheme) && !decision->input_grid.scale &&
                               (!is_guess || (!can_mix(plan) && ends_with(name, ".down_proj") &&
                                              !decision->is_chosen));
    }
    if (plan->statistics)
        spare_measured_layers(plan, reporter);
    for (size_t i = 0; i < plan->linears.all.count; i++)
        if (plan->decisions[i].is_demoted)
            plan->decisions[i].scheme = fallback_scheme(plan);
}
