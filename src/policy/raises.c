#include "src/policy/raises.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "quant/sensitivity.h"
#include "src/model/groups.h"

/* By default a group stays float if its inputs make this share of the KL, and while all such groups
 * add under this share to the size. */
#define OUTSIZED_SHARE 0.25
#define MOST_DEFAULT_GROWTH 0.01

/* The floor, one step up, and float. */
enum { MOST_RUNGS = 3 };

struct rung {
    const struct scheme *scheme;
    int64_t bytes;
    struct effect effect;
};

struct candidate {
    const char *group;
    bool is_routed;
    struct rung rungs[MOST_RUNGS];
    size_t rung_count, chosen;
};

typedef struct {
    struct candidate *items;
    size_t count;
} candidate_list;

uint64_t linear_bytes(const struct linear *linear, const struct scheme *scheme)
{
    if (!scheme)
        return 2 * linear->rows * linear->cols;
    return linear->rows * (linear->cols * code_traits[scheme->weights.code].bits / 8 +
                           2 * group_count(&scheme->weights, linear->cols));
}

/* ---- What the server can mix ---- */

static const struct scheme *floor_scheme(const struct policy *floor, size_t index)
{
    return guess_decision(floor, floor->linears.all.items[index].name).scheme;
}

/* A server that cannot mix has one kernel for all experts, and is known to take float only for
 * other linears. */
bool may_raise(const struct policy *floor, size_t index)
{
    const char *name = floor->linears.all.items[index].name;
    const struct server *server = server_of(&floor->target);
    json_object *config = floor->source->config;

    if (!floor->intents[index].scheme || floor->intents[index].reason == REASON_CHOSEN ||
        is_mtp(name, config) || !floor_scheme(floor, index))
        return false;
    if (server_needs_static(&floor->target, config, name))
        return false;
    return server->mixes_schemes || (!strstr(name, "expert") && !is_latent_projection(name));
}

static unsigned features_of(const struct scheme *scheme, const char *linear)
{
    return linear_features(scheme, experts_prefix(linear), is_attention(linear));
}

static struct folder_traits traits_of(const struct policy *floor)
{
    struct folder_traits traits = { floor->source->config, floor->options->format,
                                    model_features(floor->source->config, floor->dtype) |
                                        cache_features(floor->options->cache_code) };

    for (size_t i = 0; i < floor->linears.all.count; i++)
        traits.features |= features_of(floor->intents[i].scheme, floor->linears.all.items[i].name);
    return traits;
}

/* The next scheme against which the target has nothing new, or NULL. `traits` gains its features.
 */
static const struct scheme *step_up(const struct policy *floor, size_t index,
                                    struct folder_traits *traits)
{
    const struct scheme *from = floor_scheme(floor, index);
    const struct scheme *steps[] = { has_groups(from) ? scheme_with(CODE_INT8, CODE_FLOAT, false)
                                                      : DEFAULT_SCHEME,
                                     DEFAULT_SCHEME };

    if (!target_mixes_schemes(&floor->target) || !(has_codes(from, CODE_INT4) || is_static(from)))
        return NULL;
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        struct folder_traits raised = *traits;
        raised.features |= features_of(steps[i], floor->linears.all.items[index].name);
        if (target_objections(&floor->target, raised) ==
            target_objections(&floor->target, *traits)) {
            *traits = raised;
            return steps[i];
        }
    }
    return NULL;
}

/* ---- The candidates ---- */

static struct candidate candidate_for(const struct policy *floor, size_t index, const char *group,
                                      const struct sensitivity *sensitivity,
                                      struct folder_traits *traits)
{
    const struct linear *linear = &floor->linears.all.items[index];
    const struct scheme *from = floor_scheme(floor, index), *step = step_up(floor, index, traits);
    struct candidate candidate = { group, experts_prefix(linear->name) > 0,
                                   .rungs = { { from }, { step } }, .rung_count = step ? 3 : 2 };
    /* Rounding loses nothing of weights that keep the source's codes. */
    bool keeps_codes = floor->is_repack && can_keep_codes(floor->source, linear->tensor, from);

    for (struct rung *rung = candidate.rungs; rung < candidate.rungs + MOST_RUNGS; rung++) {
        rung->effect = effect_of(sensitivity, rung->scheme, floor->options->method != METHOD_RTN);
        if (keeps_codes && has_codes(rung->scheme, from->weights.code))
            rung->effect.of_weights = 0;
    }
    return candidate;
}

static candidate_list find_candidates(const struct policy *floor, const struct table *sensitivities,
                                      struct arena *arena)
{
    static const struct sensitivity unmeasured = { .gains = { 1 },
                                                   .plain = { { 1, 1e-4f, 1e-3f } },
                                                   .smoothed = { { 1, 1e-4f, 1e-3f } } };
    struct folder_traits traits = traits_of(floor);
    candidate_list candidates = { allocate(floor->linears.all.count, sizeof(struct candidate)), 0 };
    struct table by_group = { 0 };

    for (size_t i = 0; i < floor->linears.all.count; i++) {
        const struct linear *linear = &floor->linears.all.items[i];
        if (!may_raise(floor, i))
            continue;
        const char *group = group_name_of(linear->name, floor->source->config, arena);
        const struct sensitivity *sensitivity =
            sensitivities ? table_get(sensitivities, group) : &unmeasured;
        if (!sensitivity)
            continue;
        struct candidate *candidate = table_get(&by_group, group);
        if (!candidate) {
            group = arena_printf(arena, "%s", group);
            candidate = &candidates.items[candidates.count++];
            *candidate = candidate_for(floor, i, group, sensitivity, &traits);
            table_add(&by_group, group, candidate);
        }
        struct rung *rungs = candidate->rungs;
        for (size_t k = 0; k < MOST_RUNGS; k++)
            rungs[k].bytes += (int64_t)linear_bytes(linear, rungs[k].scheme);
    }
    table_free(&by_group);
    return candidates;
}

static raise_list raises_of(candidate_list candidates)
{
    raise_list raises = { 0 };

    for (size_t i = 0; i < candidates.count; i++) {
        const struct candidate *candidate = &candidates.items[i];
        if (candidate->chosen)
            array_push(&raises, (struct raise){ candidate->group,
                                                candidate->rungs[candidate->chosen].scheme });
    }
    free(candidates.items);
    return raises;
}

/* ---- Choosing ---- */

static double kl_at(const struct rung *rung)
{
    return rung->effect.of_weights + rung->effect.of_inputs;
}

struct step {
    struct candidate *candidate; /* NULL if there is none */
    size_t rung;
    int64_t bytes;
    double worth; /* the KL that it saves, for each of those */
};

static struct step best_step(candidate_list candidates, int64_t spare, bool may_be_float)
{
    struct step best = { 0 };

    for (size_t i = 0; i < candidates.count; i++) {
        struct candidate *candidate = &candidates.items[i];
        const struct rung *now = &candidate->rungs[candidate->chosen];
        for (size_t k = candidate->chosen + 1; k < candidate->rung_count; k++) {
            const struct rung *rung = &candidate->rungs[k];
            int64_t bytes = rung->bytes - now->bytes;
            double worth = (kl_at(now) - kl_at(rung)) / (double)MAX(bytes, 1);
            if (bytes <= spare && worth > best.worth && (rung->scheme || may_be_float))
                best = (struct step){ candidate, k, bytes, worth };
        }
    }
    return best;
}

/* Greedy, as for a fractional knapsack. One group stays quantized: a server refuses a folder that
 * is described so and has no such layer. */
raise_list raises_within(const struct policy *floor, const struct table *sensitivities,
                         uint64_t *spare, struct arena *arena)
{
    candidate_list candidates = find_candidates(floor, sensitivities, arena);
    int64_t left = (int64_t)MIN(*spare, (uint64_t)INT64_MAX);
    size_t quantized = candidates.count;

    for (;;) {
        struct step step = best_step(candidates, left, quantized > 1);
        if (!step.candidate)
            break;
        step.candidate->chosen = step.rung;
        quantized -= !step.candidate->rungs[step.rung].scheme;
        left -= step.bytes;
    }
    *spare = (uint64_t)left;
    return raises_of(candidates);
}

static int by_input_effect(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    double of_a = a->rungs[0].effect.of_inputs, of_b = b->rungs[0].effect.of_inputs;

    return of_a != of_b ? (of_a < of_b) - (of_a > of_b) : strcmp(a->group, b->group);
}

static uint64_t floor_bytes(const struct policy *floor)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < floor->linears.all.count; i++)
        bytes += linear_bytes(&floor->linears.all.items[i], floor->intents[i].scheme);
    return bytes;
}

raise_list raises_by_default(const struct policy *floor, const struct table *sensitivities,
                             struct arena *arena)
{
    if (!target_mixes_schemes(&floor->target) || floor->options->method == METHOD_RTN)
        return (raise_list){ 0 };
    candidate_list candidates = find_candidates(floor, sensitivities, arena);
    double left = MOST_DEFAULT_GROWTH * (double)floor_bytes(floor), total = 0;

    /* A static input that suffers so becomes dynamic. */
    for (size_t i = 0; i < candidates.count; i++) {
        struct rung *rungs = candidates.items[i].rungs;
        if (is_static(rungs[0].scheme) && rungs[1].scheme)
            rungs[0].effect = rungs[1].effect;
        total += kl_at(&rungs[0]);
    }
    qsort(candidates.items, candidates.count, sizeof *candidates.items, by_input_effect);
    for (size_t i = 0; i < candidates.count; i++) {
        struct candidate *candidate = &candidates.items[i];
        size_t top = candidate->rung_count - 1;
        double growth = (double)(candidate->rungs[top].bytes - candidate->rungs[0].bytes);
        if (candidate->rungs[0].effect.of_inputs > OUTSIZED_SHARE * total && growth < left &&
            !candidate->is_routed) {
            candidate->chosen = top;
            left -= growth;
        }
    }
    return raises_of(candidates);
}

void raises_apply(struct policy *policy)
{
    const raise_list *raises = &policy->options->raises;
    struct table by_group = { 0 };
    struct arena arena = { 0 };

    for (size_t i = 0; i < raises->count; i++)
        table_add(&by_group, raises->items[i].group, &raises->items[i]);
    for (size_t i = 0; raises->count && i < policy->linears.all.count; i++) {
        const char *name = policy->linears.all.items[i].name;
        const struct raise *raise =
            table_get(&by_group, group_name_of(name, policy->source->config, &arena));
        if (raise && policy->intents[i].scheme)
            policy->intents[i] = (struct decision){ raise->scheme, REASON_RAISED };
    }
    table_free(&by_group);
    arena_free(&arena);
}
