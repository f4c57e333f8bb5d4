#include "quant/routing.h"

#include <math.h>

#include "quant/layer_math.h"

static size_t index_of_best(const float *values, size_t count)
{
    size_t best = 0;

    for (size_t i = 1; i < count; i++)
        best = values[i] > values[best] ? i : best;
    return best;
}

static float score_group(const float *choice_scores, size_t size, enum group_score score)
{
    size_t best = index_of_best(choice_scores, size);
    float second = -INFINITY;

    for (size_t i = 0; i < size; i++)
        second = i == best ? second : fmaxf(second, choice_scores[i]);
    return choice_scores[best] + (score == GROUPS_BY_BEST_TWO && size > 1 ? second : 0);
}

static void drop_groups(const struct routing *routing, float *choice_scores, float *group_scores)
{
    size_t size = routing->experts / routing->groups;

    for (size_t group = 0; group < routing->groups; group++)
        group_scores[group] = score_group(choice_scores + group * size, size, routing->group_score);
    for (size_t kept = 0; kept < routing->kept_groups; kept++)
        group_scores[index_of_best(group_scores, routing->groups)] = -INFINITY;
    for (size_t expert = 0; expert < routing->experts; expert++)
        if (group_scores[expert / size] != -INFINITY)
            choice_scores[expert] = -INFINITY;
}

static void score_experts(const struct routing *routing, float *logits)
{
    if (!routing->is_sigmoid && !routing->is_root_softplus) {
        softmax(logits, routing->experts, 1);
        return;
    }
    for (float *x = logits; x < logits + routing->experts; x++)
        *x = routing->is_sigmoid ? 1 / (1 + expf(-*x))
                                 : sqrtf(fmaxf(*x, 0) + log1pf(expf(-fabsf(*x))));
}

static void weigh_by_scores(const struct routing *routing, const float *scores, struct pick *picks)
{
    float sum = 0;

    for (size_t i = 0; i < routing->top_k; i++)
        sum += scores[picks[i].expert];
    float factor = routing->scale / (routing->normalizes ? fmaxf(sum, routing->least_sum) : 1);
    for (size_t i = 0; i < routing->top_k; i++)
        picks[i].weight = scores[picks[i].expert] * factor;
}

void route_token(const struct routing *routing, float *logits, const float *bias, float *scratch,
                 struct pick *picks)
{
    float *scores = logits, *choice_scores = scratch;

    score_experts(routing, scores);
    for (size_t i = 0; i < routing->experts; i++)
        choice_scores[i] = scores[i] + (bias ? bias[i] : 0);
    if (routing->group_score != GROUPS_NONE)
        drop_groups(routing, choice_scores, scratch + routing->experts);
    for (size_t i = 0; i < routing->top_k; i++) {
        picks[i].expert = (uint32_t)index_of_best(choice_scores, routing->experts);
        choice_scores[picks[i].expert] = -INFINITY;
    }
    weigh_by_scores(routing, scores, picks);
}

/* The first pick of this expert, or `count`. */
static size_t place_of(const struct pick *picks, size_t count, uint32_t expert)
{
    size_t place = 0;

    while (place < count && picks[place].expert != expert)
        place++;
    return place;
}

void weigh_picks(const struct routing *routing, float *logits, struct pick *picks)
{
    uint32_t unused = 0;

    score_experts(routing, logits);
    weigh_by_scores(routing, logits, picks);
    for (size_t i = 1; i < routing->top_k; i++) {
        size_t first = place_of(picks, i, picks[i].expert);
        if (first == i)
            continue;
        picks[first].weight += picks[i].weight;
        while (place_of(picks, routing->top_k, unused) < routing->top_k)
            unused++;
        picks[i] = (struct pick){ unused, 0 };
    }
}
