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

static float group_worth(const float *merits, size_t size, enum group_score score)
{
    size_t best = index_of_best(merits, size);
    float second = -INFINITY;

    for (size_t i = 0; i < size; i++)
        second = i == best ? second : fmaxf(second, merits[i]);
    return merits[best] + (score == GROUPS_BY_BEST_TWO && size > 1 ? second : 0);
}

static void drop_groups(const struct routing *routing, float *merits, float *worths)
{
    size_t size = routing->experts / routing->groups;

    for (size_t group = 0; group < routing->groups; group++)
        worths[group] = group_worth(merits + group * size, size, routing->group_score);
    for (size_t kept = 0; kept < routing->kept_groups; kept++)
        worths[index_of_best(worths, routing->groups)] = -INFINITY;
    for (size_t expert = 0; expert < routing->experts; expert++)
        if (worths[expert / size] != -INFINITY)
            merits[expert] = -INFINITY;
}

void route_token(const struct routing *routing, float *logits, const float *bias, float *scratch,
                 struct pick *picks)
{
    float *scores = logits, *merits = scratch, sum = 0;

    if (!routing->is_sigmoid)
        softmax(scores, routing->experts, 1);
    for (size_t i = 0; i < routing->experts; i++) {
        scores[i] = routing->is_sigmoid ? 1 / (1 + expf(-logits[i])) : scores[i];
        merits[i] = scores[i] + (bias ? bias[i] : 0);
    }
    if (routing->group_score != GROUPS_NONE)
        drop_groups(routing, merits, scratch + routing->experts);
    for (size_t i = 0; i < routing->picks; i++) {
        size_t expert = index_of_best(merits, routing->experts);
        picks[i] = (struct pick){ (uint32_t)expert, scores[expert] };
        merits[expert] = -INFINITY;
        sum += scores[expert];
    }
    for (size_t i = 0; i < routing->picks; i++)
        picks[i].weight *=
            routing->scale / (routing->normalizes ? fmaxf(sum, routing->least_sum) : 1);
}
