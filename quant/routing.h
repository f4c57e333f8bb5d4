/* How a mixture of experts picks a token's experts from its router's logits. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* How a group of experts is scored, where only the best groups may be picked from. */
enum group_score { GROUPS_NONE, GROUPS_BY_BEST, GROUPS_BY_BEST_TWO };

struct routing {
    size_t experts, top_k;
    bool is_sigmoid; /* else softmax */
    enum group_score group_score;
    size_t groups, kept_groups;
    bool normalizes; /* the picked weights, by their sum or by `least_sum` */
    float least_sum, scale;
    bool is_root_softplus; /* scores are sqrt(log(1 + exp(logit))), in place of softmax */
};

struct pick {
    uint32_t expert;
    float weight;
};

/* Overwrites `logits`. The `bias`, which may be NULL, steers the choice but not the weights.
 * `scratch` holds twice as many values as there are experts. */
void route_token(const struct routing *routing, float *logits, const float *bias, float *scratch,
                 struct pick *picks);

/* For picks that have their experts already. Overwrites `logits`. An expert that is there twice
 * gets both weights, and one that is not there takes the other place, with none. */
void weigh_picks(const struct routing *routing, float *logits, struct pick *picks);
